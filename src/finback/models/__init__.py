"""One file for each family: its config, its graph and its weights' names."""
