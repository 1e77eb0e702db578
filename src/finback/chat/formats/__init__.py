"""The ways in which models mark thoughts and tool calls, one in each file."""
