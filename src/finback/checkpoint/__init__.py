"""Every source of a model, as one thing: a typed config, lazy weights and tokenizer files."""
