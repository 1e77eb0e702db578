"""Training a draft head on a model's own replies, for `finback train-head`."""
