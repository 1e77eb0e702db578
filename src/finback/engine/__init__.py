"""Requests, pages and the loop that runs them. It knows no tensor and no text."""
