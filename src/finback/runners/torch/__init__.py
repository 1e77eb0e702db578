"""The torch runner: a graph lowered to PyTorch, with Triton kernels where there is a GPU."""
