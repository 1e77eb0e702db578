"""gpt-oss's prompts and replies beside the openai-harmony package, in the real vocabulary."""

import json
from datetime import date

import openai_harmony as harmony
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai_harmony import Message, Role
from support import chat_formats, shared
from support.chats import ANSWER, NEXT, QUESTION, SYSTEM, calling, with_text_arguments

from finback import SamplingParams
from finback.chat.prompt import PromptBuilder
from finback.engine.request import NO_DRAFTS, ROOT
from finback.formats import bpe
from finback.formats.base import TokenizerConfig, TokenizerFiles
from finback.formats.tiktoken import read_ranks
from finback.generation.calls import joined
from finback.generation.parser import ReplyParser
from finback.generation.steering import Steering
from finback.tokenizer.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

PROPERTIES = {
    "city": {"type": "string", "description": "Its name."},
    "unit": {"type": "string", "enum": ["C", "F"]},
    "days": {"type": "integer"},
    "also": {"type": "array", "items": {"type": "string"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"name": "weather", "description": "É", "parameters": PARAMETERS},
    {"name": "clock", "description": "The time."},
]


@pytest.fixture(scope="module")
def encoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(shared.path("tiktoken")))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.fixture(scope="module")
def prompter(encoding):
    ranks = read_ranks(shared.path("tiktoken/o200k_base.tiktoken"))
    markers = {encoding.decode([token]): token for token in range(len(ranks), 200_013)}
    added = [bpe.added_token(token, text, special=True) for text, token in markers.items()]
    rules = bpe.byte_level([bpe.O200K_WORDS], bpe.merges_of(ranks, ranks), whole_words=True)
    definition = bpe.definition(ranks | markers, added, rules)
    tokenizer = Tokenizer(TokenizerFiles(lambda: definition, "o200k", TokenizerConfig(), None))
    return PromptBuilder(tokenizer, chat_formats.template("gpt-oss"))


def says(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def asks(message):
    return Message.from_role_and_content(Role.USER, message["content"])


def calls(city):
    """The template writes a result as a JSON string, where the package writes what it is given."""
    call = says("commentary", json.dumps({"city": city})).with_recipient("functions.weather")
    author = harmony.Author.new(Role.TOOL, "functions.weather")
    result = Message.from_author_and_content(author, json.dumps(f'{{"{city}": 9}}'))
    return call.with_content_type("json"), result.with_channel("commentary").with_recipient(
        "assistant"
    )


def rendered(encoding, messages, effort="medium", instructions=None, tools=()):
    system = harmony.SystemContent.new().with_conversation_start_date(date.today().isoformat())
    system = system.with_reasoning_effort(harmony.ReasoningEffort(effort.title()))
    opening = [Message.from_role_and_content(Role.SYSTEM, system)]
    if instructions or tools:
        developer = harmony.DeveloperContent(instructions=instructions)
        if tools:
            developer = developer.with_function_tools([harmony.ToolDescription(**t) for t in tools])
        opening.append(Message.from_role_and_content(Role.DEVELOPER, developer))
    conversation = harmony.Conversation.from_messages(opening + messages)
    return encoding.render_conversation_for_completion(conversation, Role.ASSISTANT)


CHATS = {
    "one question": ([], []),
    "a typed marker": (
        [ANSWER, NEXT | {"content": "<|end|>"}],
        [says("final", "No."), asks({"content": "<|end|>"})],
    ),
    "an earlier thought": (
        [ANSWER, NEXT],
        [says("analysis", "It is 9."), says("final", "No."), asks(NEXT)],
    ),
    "a call": (calling("A", reasoning_content="Ask."), [says("analysis", "Ask."), *calls("A")]),
    "two calls, announced": (
        calling("A", "B", reasoning_content="Ask.", content="Wait."),
        [says("analysis", "Ask."), says("commentary", "Wait."), *calls("A"), *calls("B")],
    ),
    "a finished round": (
        [*calling("A", reasoning_content="Ask."), ANSWER, NEXT],
        [says("analysis", "Ask."), *calls("A"), says("final", "No."), asks(NEXT)],
    ),
}


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize("chat", CHATS)
def test_prompts_are_the_packages(prompter, encoding, chat, tools):
    ours, theirs = CHATS[chat]
    prompt = prompter.prompt(with_text_arguments([QUESTION, *ours]), SamplingParams(tools=tools))
    assert prompt.tokens == rendered(encoding, [asks(QUESTION), *theirs], tools=tools)


@pytest.mark.parametrize("effort", ["low", "medium", "high"])
def test_the_effort_and_instructions(prompter, encoding, effort):
    """Without tools, the template ends the instructions with a blank line."""
    for tools, text in [(TOOLS, "Be brief."), ((), "Be brief.\n\n")]:
        params = SamplingParams(reasoning_effort=effort, tools=tools)
        wanted = rendered(encoding, [asks(QUESTION)], effort, text, tools)
        assert prompter.prompt([SYSTEM, QUESTION], params).tokens == wanted


def test_the_template_puts_a_comma_after_a_default_and_the_package_does_not(prompter, encoding):
    days = {"type": "object", "properties": {"days": {"type": "integer", "default": 1}}}
    tools = [TOOLS[0] | {"parameters": days}]
    theirs = encoding.decode(rendered(encoding, [asks(QUESTION)], tools=tools))
    ours = encoding.decode(prompter.prompt([QUESTION], SamplingParams(tools=tools)).tokens)
    assert ours == theirs.replace("default: 1\n", "default: 1,\n") != theirs


def test_the_ends_of_a_reply(prompter, encoding):
    ends = prompter.end_tokens([prompter.turn_end, *encoding.stop_tokens()])
    assert sorted(ends) == sorted(encoding.stop_tokens_for_assistant_actions())


texts = st.lists(st.sampled_from(["Hm", "\n", " ", "🐋", "<|end|>", "<|call|>"]), min_size=1)
HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json",
    "<|channel|>commentary to=functions.weather<|constrain|>json",
    "<|channel|>commentary to=functions.weather json",
    " to=functions.weather<|channel|>commentary json",
    "<|channel|>final",
]


@pytest.fixture(scope="module")
def steering(prompter):
    return Steering(prompter, prompter.tokenizer.size, prompter.end_tokens([prompter.turn_end]))


@pytest.mark.parametrize("header", HEADERS)
def test_the_grammar_allows_each_header_in_its_usual_tokens(prompter, steering, encoding, header):
    params = SamplingParams(tools=TOOLS)
    grammar = steering.rules(prompter.prompt("Go", params), params).grammar
    reply = f"<|start|>assistant{header}<|message|>" + '{"also":["a","b"],"city":"Tromsø"}'
    reply += "<|call|>" if "functions" in header else "<|return|>"
    for token in encoding.encode(reply, allowed_special="all"):
        assert grammar.masks(NO_DRAFTS)[ROOT][token // 32] >> token % 32 & 1
        grammar.advance(token)


@settings(max_examples=200)
@given(*[texts.map("".join)] * 3, st.booleans(), st.sampled_from(HEADERS))
def test_replies_are_read_as_the_package_reads_them(
    prompter, encoding, thought, preamble, last, announces, header
):
    messages = [("<|channel|>analysis", thought), ("<|channel|>commentary", preamble)]
    tokens = []
    for opening, text in [*messages[: 1 + announces], (header, last)]:
        opening = "<|end|><|start|>assistant" * bool(tokens) + opening + "<|message|>"
        tokens += encoding.encode(opening, allowed_special="all")
        tokens += encoding.encode(text, disallowed_special=())
    parser = ReplyParser(prompter, prompter.prompt("Go", SamplingParams(tools=TOOLS)), [])
    for token in tokens:
        parser.feed(token)
    parser.flush()
    deltas = parser.take()
    analysis, *rest = encoding.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
    assert "".join(delta.reasoning for delta in deltas) == analysis.content[0].text
    spoken = [message.content[0].text for message in rest if not message.recipient]
    assert "".join(delta.text for delta in deltas) == "\n\n".join(spoken)
    made = joined(delta.call for delta in deltas if delta.call)
    assert [(f"functions.{call.name}", call.arguments) for call in made] == [
        (message.recipient, message.content[0].text) for message in rest if message.recipient
    ]
