"""Passes that rewrite a finished graph, the same way for every model family."""
