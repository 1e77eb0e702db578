import os
import stat
import threading

import pytest

from finback.files.storage import write_whole


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_file_keeps_its_mode_and_its_link(tmp_path, mode):
    (file := tmp_path / "file").write_bytes(b"old")
    file.chmod(mode)
    (link := tmp_path / "link").symlink_to(file)
    with write_whole(link) as new:
        assert not os.fstat(new.fileno()).st_mode & 0o077
        new.write(b"new")
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"new", mode)
    assert link.is_symlink()


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    got = []
    (reader := threading.Thread(target=lambda: got.append(pipe.read_bytes()), daemon=True)).start()
    with write_whole(pipe) as file:
        file.write(b"text")
    assert pipe.is_fifo()
    reader.join()
    assert got == [b"text"]
