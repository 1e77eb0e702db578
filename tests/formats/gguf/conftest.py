from functools import cache

import pytest
from support import deepseek, gguf_files, tiny


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """A tiny model whose rows are whole blocks, by its name in support.tiny or as "deepseek"."""
    root = tmp_path_factory.mktemp("sources")

    @cache
    def folder(name):
        if name == "deepseek":
            return deepseek.save(root / name, **gguf_files.V3_SIZES)
        if name in ("phi4-mini-even", "glm-even"):  # whose other sizes follow from their heads'
            return tiny.save(name, root / name, **{"head_dim": 64} if "phi" in name else {})
        return tiny.save(name, root / name, **gguf_files.SIZES, num_key_value_heads=2)

    return folder


@pytest.fixture
def file(source, tmp_path):
    return gguf_files.write(source("qwen2"), tmp_path / "mödel.gguf")
