from functools import cache

import pytest
from support import deepseek


@pytest.fixture(scope="session")
def splittable(tmp_path_factory):
    """A tiny DeepSeek-V3 in one of support.deepseek's quantised forms."""
    root = tmp_path_factory.mktemp("splittable")
    source = deepseek.save(root / "source", **deepseek.SPLITTABLE)
    return cache(lambda form: deepseek.quantize(source, root / form, form, block=32)[0])
