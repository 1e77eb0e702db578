"""The graph of whichever model a config describes."""

from finback.checkpoint.config import ModelConfig
from finback.models import deepseek, dense
from finback.models.graph import Graph


def build_graph(config: ModelConfig) -> Graph:
    return deepseek.build(config, config.deepseek) if config.deepseek else dense.build(config)
