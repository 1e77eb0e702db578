"""Measures quantisation loss and GSM8K accuracy."""
