"""A reader of a reply's events misses none, whether or not it is woken for each."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from finback.generation.events import Delta, Failed
from finback.generation.inbox import EventInbox


@pytest.mark.parametrize("until_end", [False, True])
def test_no_event_is_lost_or_reordered_between_threads(until_end):
    inbox, sent = EventInbox(), [*(Delta(text=str(n)) for n in range(5000)), Failed(OSError())]

    def read():
        got = []
        while len(got) < len(sent):
            got += inbox.take(until_end=until_end)
        return got

    with ThreadPoolExecutor(1) as reader:
        taken = reader.submit(read)
        for event in sent:
            inbox.put([event])
        assert taken.result(10) == sent
