"""Benchmarks and scoring."""
