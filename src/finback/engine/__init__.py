"""The scheduler, the paged KV cache and the step loop. It handles no tensors and no text."""
