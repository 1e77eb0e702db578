"""Rewrites of a finished graph. They ask the graph, never the family."""
