"""What the model wrote can be seen on the page, and not only found in its DOM."""

import re
import unicodedata
from collections import Counter

import pytest
from playwright.sync_api import expect
from support.web import chat_of

from finback.files.text import read_text
from finback.loading.drafting import CORPUS

# The text of which every box lies within the reply, or within something that scrolls.
VISIBLE = """(root) => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), seen = [];
    const range = document.createRange(), frame = root.getBoundingClientRect();
    while (walker.nextNode()) {
        const node = walker.currentNode;
        const scrolls = node.parentElement.closest("pre, table, .formula");
        range.selectNode(node);
        const boxes = [...range.getClientRects()].filter((box) => box.width);
        const end = scrolls ? Infinity : frame.right + 8;
        const inside = boxes.every((box) => box.left >= frame.left - 1 && box.right <= end);
        if (boxes.length && inside) seen.push(node.data);
    }
    return seen;
}"""


def visible(page, texts):
    expect(page.locator(".answer")).to_have_count(len(texts))
    expect(page.locator(".answer > .plain:not(:empty)")).to_have_count(0)
    return [answer.evaluate(VISIBLE) for answer in page.locator(".answer").all()]


def show(visit, texts):
    return visible(
        visit(store={"finback.chat.a": chat_of(*(("Q", t) for t in texts))}, chat="a"), texts
    )


def test_what_looks_like_markup(sized):
    cases = {
        "1945.": "1945.",
        "1914.\n1918.\n1939.": "1914. 1918. 1939.",
        "| a | b |\n|-|-|\n| P(A|B) | meaning |\n| $|x|$ | size |": "a b P(A|B) meaning |x| size",
        "2*π*r*h and __init__": "2*π*r*h and __init__",
        r"\(a \not= 0.\overline{142857} \tag{7}\)": "a ≠ 0.142857 (7)",
        r"\[\begin{array}{r} 12 \\[6pt] \hline 34 \end{array}\]": "12 34",
    }
    seen = ["".join("".join(parts).split()) for parts in show(sized, cases)]
    assert seen == [wanted.replace(" ", "") for wanted in cases.values()]


@pytest.mark.slow
def test_every_word_and_number_of_real_replies(sized):
    texts = [
        entry.partition("@@ thought\n")[2] for entry in read_text(CORPUS).split("@@ question\n")[1:]
    ]
    assert len(texts) >= 30
    for text, parts in zip(texts, show(sized, texts), strict=True):
        text = re.sub(r"\\(begin|end)\{[a-z*]+\}(\{[lcr|]+\})?|\\[a-zA-Z]+", " ", text)
        seen = unicodedata.normalize("NFKC", "".join(parts))
        words = Counter(re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", text)))
        assert [word for word, count in words.items() if seen.count(word) < count] == []
