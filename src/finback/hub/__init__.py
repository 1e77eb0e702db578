"""Finds and opens models: short names, folders, Hub downloads and other tools' stores."""
