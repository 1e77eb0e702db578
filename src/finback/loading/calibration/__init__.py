"""Calibration: runs a model one block at a time to collect activation statistics."""
