"""Where a model is: short names, folders, and downloads from the Hub."""
