"""From messages and tools to a prompt, through the model's own template."""
