import pytest
from support import scripted, tiny
from support.server import serve


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny_model, shared_home):
    """It offers "talker", "caller" and "random", by the names of their folders."""
    root = tmp_path_factory.mktemp("offered")
    for name in ("talker", "caller"):
        (root / name).mkdir()
    scripted.save(root / "talker", ["Let", " me", " see."], ['{"a":', " 13", "}"])
    scripted.save_caller(root / "caller", "add", {"a": 2, "b": 3})
    tiny.edit_json(root / "talker/config.json", max_position_embeddings=2000)
    tiny.copy(tiny_model("qwen2"), root / "random")
    with serve(["talker", "caller", "random"], "--threads", 1, cwd=root) as served:
        yield served
