"""Builds a prompt from messages and tools, through the model's own chat template."""
