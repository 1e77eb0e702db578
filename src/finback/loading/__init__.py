"""From a name and options to a running engine: `plan` decides, and `load` does it."""
