"""The command line: one file for each command, which only parses and prints."""
