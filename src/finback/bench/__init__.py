"""Measures speed, runs load tests, and estimates what hardware can do."""

from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.txt")  # for when the user gives no text
