"""Each model, written once as a graph that knows no device."""
