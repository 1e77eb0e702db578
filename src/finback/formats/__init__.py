"""File formats. Each gives a Checkpoint: a config, tokenizer files and lazy weights."""
