"""Turns a model's name and options into a running engine: `plan` decides, and `load` does it."""
