"""Keeping, finding and importing chats, and files in a message."""

import json
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.web import ask, button, chat_of, chats, in_list, said, stored

# The released page wrote these two files. Never edit them.
RELEASED = Path(__file__).with_name("version_1")


def upload(page, control, name, data):
    file = {"name": name, "mimeType": "text/plain", "buffer": data}
    page.locator(f"{control} + input").set_input_files(file)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_what_the_release_stored_or_downloaded_opens_whole(visit, encoding):
    store = json.loads((RELEASED / "store.json").read_bytes())
    page = visit(store=None if encoding else store)
    if encoding:
        download = (RELEASED / "finback-chats.json").read_text("utf-8").encode(encoding)
        for message in ("Imported 2 chats.", "Imported 0 chats. Here already: 2."):
            upload(page, "#import", "chats.json", download)
            expect(page.get_by_role("alert")).to_contain_text(message)
    for old in (json.loads(text) for key, text in store.items() if ".chat." in key):
        in_list(page, old["turns"][0]["prompt"]).click()
        expect(page.locator(".prompt")).to_have_text([turn["prompt"] for turn in old["turns"]])
        request = ask(page, "And then?")
        assert said(request)[0] == "Be brief." and request["temperature"] == 0.5
        [new] = [c for c in chats(page) if c["turns"][0]["prompt"] == old["turns"][0]["prompt"]]
        assert all(
            a.items() <= b.items() for a, b in zip(old["turns"], new["turns"][:-1], strict=True)
        )


def test_a_file_with_no_chats_changes_nothing(visit):
    page = visit()
    for data, message in [(b"[1", "holds no chats"), (b'{"finback.chat.a": 1}', "Damaged")]:
        upload(page, "#import", "a.json", data)
        expect(page.get_by_role("alert")).to_contain_text(message)
    assert stored(page) == {}


def test_500_chats_have_dates_and_can_be_searched_and_renamed(visit):
    now = time.time() * 1000
    store = {
        f"finback.chat.{n}": chat_of((f"Chat {n}", f"Answer x{n}y"), updated=now - n * 86_400_000)
        for n in range(500)
    }
    page = visit(store=store)
    expect(page.get_by_role("link")).to_have_count(500)
    expect(page.locator(".date").first).to_have_text("Today")
    page.get_by_label("Search the chats").fill("answer X417y")
    expect(page.get_by_role("link")).to_have_text(["Chat 417"])
    in_list(page, "Rename Chat 417").click()
    page.get_by_label("Title").fill("<b>Kept</b>")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.get_by_role("link").nth(417)).to_have_text("<b>Kept</b>")


def test_text_files_go_with_a_message_and_others_are_refused(visit):
    page = visit()
    for data, message in [(b"\x89PNG\0", "is not text"), (b"a" * (1 << 20) + b"a", "over 1 MiB")]:
        upload(page, "#attach", "bad", data)
        expect(page.get_by_role("alert")).to_contain_text(message)
    upload(page, "#attach", "notes.md", "Ça\r\n```\r\n".encode("utf-16"))
    expect(button(page, "Remove notes.md")).to_be_visible()
    page.reload()
    assert said(ask(page, "Why?")) == ["notes.md:\n``````\nÇa\n```\n``````\n\nWhy?"]
    page.get_by_text("notes.md").click()
    expect(page.locator(".files pre")).to_have_text("Ça ```")
