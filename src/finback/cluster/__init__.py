"""Tensor, expert and data parallelism: engines in this process drive runners in other processes."""
