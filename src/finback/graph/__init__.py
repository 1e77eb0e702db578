"""The graph of operations that describes a model, and the passes that rewrite it."""
