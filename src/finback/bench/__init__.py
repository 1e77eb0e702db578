"""Speed, load and estimates."""

from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.txt")  # for when the user gives no text
