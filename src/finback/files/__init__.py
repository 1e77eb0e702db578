"""Reads users' text, JSON and CSV files tolerantly, and writes Finback's own files safely."""
