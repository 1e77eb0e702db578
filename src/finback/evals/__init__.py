"""Quality and accuracy."""
