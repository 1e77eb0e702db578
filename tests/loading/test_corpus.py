import pytest
from support import tiny

from finback import InputError
from finback.hub.dummy import BOS


@pytest.fixture
def read(llm, tmp_path):
    def windows(name, content, tokens=5000):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return llm.model.read_windows(tmp_path / name, tokens)

    return windows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é one\n\ntwo\n"),
        ("a.txt", "\ufeff\r\né one\r\n\r\ntwo"),
        ("a.jsonl", '{"text": "é one", "id": "x"}\n\n{"text": "two"}'),
        ("a.txt", "é one\r\n\r\ntwo\r\n".encode("utf-16")),
        ("a.JSONL", '\ufeff"é one"\r\n"two"\r\n'),
        ("no suffix", '{"question": "é one", "n": 1}\n{"answer": "two"}\n'),
        ("a.json", '[\n  "é one",\n  {"text": "two"}\n]'),
    ],
)
def test_the_same_text_however_it_is_saved(llm, read, name, content):
    [window] = read(name, content)
    assert llm.tokenizer.decode(window) == f"{BOS}é one\n\ntwo"


def test_messages_go_through_the_template(llm, read):
    line = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    [window] = read("chats.jsonl", line)
    wanted = f"{BOS}<｜User｜>a<｜Assistant｜><think>\n\n</think>\n\nb"
    assert llm.tokenizer.decode(window) == wanted


def test_windows(read):
    windows = read("long.txt", "0123456789\n" * 10**5, tokens=1100)
    assert [len(window) for window in windows] == [512, 512, 79]
    assert {window[0] for window in windows} == {tiny.MARKERS.bos}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "next to no text"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "not UTF-8"),
        ("a.jsonl", '"a"\n\n{"text": }', "line 3: It is not valid JSON"),
        ("a.jsonl", '{"n": 1}', "line 1: It holds no text"),
        ("a.jsonl", '{"messages": [{"role": "x"}]}', "line 1: messages"),
    ],
)
def test_a_bad_file(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)
