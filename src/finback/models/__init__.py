"""One file for each model family: its config, its graph, and how its checkpoints map onto that."""
