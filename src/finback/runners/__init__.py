"""What computes a graph. Each runner lowers the same graph, and takes the same batches."""
