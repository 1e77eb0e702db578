from support.measuring import cli, mock

__all__ = ["cli", "mock"]
