"""The CPU runner: Python lowers the graph to a plan once, and C++ runs it at every step."""
