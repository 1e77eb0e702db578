"""Readers of model files. Each returns a Checkpoint: a config, a tokenizer and lazy weights."""
