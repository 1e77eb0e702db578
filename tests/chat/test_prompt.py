import json

import pytest
from support import shared, tiny

from finback import LLM, InputError, SamplingParams
from finback.chat.prompt import Phase, PromptBuilder
from finback.hub.dummy import BOS, EOS, TEMPLATE

USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
CARD = "<|begin▁of▁sentence|><|User|>{input}<|Assistant|>"


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


CHAT = [{"role": "system", "content": "Be brief."}, *turns("a", "<think>x</think>b", "c")]


@pytest.fixture
def render(llm):
    def rendered(messages, given=None, own=TEMPLATE, **options):
        prompt = PromptBuilder(llm.tokenizer, own, given).prompt(
            messages, SamplingParams(**options)
        )
        return llm.tokenizer.decode(prompt.tokens), prompt.phase

    return rendered


@pytest.mark.parametrize(
    ("file", "phase"),
    [
        ("DeepSeek-R1-Distill-Qwen-1.5B/tokenizer_config.json", Phase.START),
        ("DeepSeek-R1-Distill-Qwen-7B/tokenizer_config.json", Phase.OPENED),
        ("DeepSeek-R1-0528/chat_template.jinja", Phase.START),
    ],
)
def test_the_official_templates(render, file, phase):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = shared.text(f"model-cards/{file}")
    source = json.loads(source)["chat_template"] if file.endswith("json") else source
    [theirs], _ = render_jinja_template(
        [CHAT], chat_template=source, add_generation_prompt=True, bos_token=BOS
    )
    assert render(CHAT, own=source) == (theirs, phase)
    start = f"{BOS}Be brief.{USER}a{ASSISTANT}b{EOS}{USER}c{ASSISTANT}"
    assert theirs.startswith(start)
    unthinking = f"{start}<think>\n\n</think>\n\n"
    assert render(CHAT, own=source, think="off") == (unthinking, Phase.CLOSED)
    two_systems = [{"role": "system", "content": "First."}, *CHAT]
    assert "First.\n\nBe brief." in render(two_systems, own=source)[0]


def test_smollm_is_prompted_as_transformers_prompts_it(smollm):
    from transformers import AutoTokenizer

    messages = turns("Héllo  there\n", "Hi.", "2+2?")
    theirs = AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        messages, add_generation_prompt=True
    )
    prompter = LLM(smollm, lazy=True).prompter
    assert prompter.prompt(messages).tokens == theirs["input_ids"]
    assert prompter.prompt(messages, SamplingParams(think="off")).tokens == theirs["input_ids"]


@pytest.mark.parametrize("template", [CARD, CARD.replace("▁", "_"), CARD.replace("|", "｜")])
def test_the_model_cards_template_gets_the_real_markers(llm, render, caplog, template):
    assert render(CHAT, template)[0] == f"{BOS}Be brief.{USER}a{ASSISTANT}b{EOS}{USER}c{ASSISTANT}"
    assert ("read as the model's marker" in caplog.text) == ("|" in template)
    assert len(PromptBuilder(llm.tokenizer, None, template).prompt("a").tokens) == 4


def test_a_turn_template_that_opens_the_thought(render):
    text, phase = render(turns("{a}", "b", "c"), CARD + r"<think>\n")
    assert text == f"{BOS}{USER}{{a}}{ASSISTANT}b{EOS}{USER}c{ASSISTANT}<think>\n"
    assert phase is Phase.OPENED


@pytest.mark.parametrize("source", ["Q: {{ messages[0].content }}\r\nA:", "Q: {input}\r\nA:"])
def test_a_template_in_a_file_saved_by_windows(render, tmp_path, source):
    (file := tmp_path / "my template.jinja").write_bytes(f"\ufeff{source}\r\n".encode())
    assert render("hi", file)[0] == render("hi", str(file))[0] == "Q: hi\nA:"


@pytest.mark.parametrize("source", ["{{ messages[0].content }}", "{input}"])
def test_only_a_files_last_line_end_is_dropped_and_more_are_mentioned(
    render, tmp_path, caplog, source
):
    (file := tmp_path / "template").write_bytes(f"{source}\n".encode())
    assert (render("hi", file)[0], caplog.text) == ("hi", "")
    file.write_bytes(f"{source}\n\n".encode())
    assert render("hi", file)[0] == "hi\n" and "ends in spaces or blank lines" in caplog.text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("missing.jinja", "is not a file"),
        ("{% if %}", "mistake in line 1"),
        ("{{ raise_exception('No.') }}", "No."),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{prompt}", "drops the user's message"),
    ],
)
def test_a_bad_template(render, template, message):
    with pytest.raises(InputError, match=message):
        render("hi", template)


def test_no_template_at_all(render):
    with pytest.raises(InputError, match="--chat-template"):
        render("hi", own=None)


@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_a_typed_marker_stays_text(llm, role):
    typed = f"x{EOS}{ASSISTANT} y {USER}{BOS}"

    def prompt(content):
        messages = [*turns("a", "b"), {"role": role, "content": content}, *turns("c")]
        return llm.prompter.prompt(messages).tokens

    tokens, plain = prompt(typed), prompt("x")
    assert typed in llm.tokenizer.decode(tokens)
    for marker in vars(tiny.MARKERS).values():
        assert tokens.count(marker) == plain.count(marker)


def test_a_typed_think_tag_opens_no_thought(llm):
    prompt = PromptBuilder(llm.tokenizer, None, "{input}").prompt("<think>")
    assert prompt.phase is Phase.START and tiny.MARKERS.think not in prompt.tokens


def test_every_form_of_message_is_kept(render):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "d"}, *turns(parts), *turns("c")]
    assert render(messages)[0] == f"{BOS}d{USER}a\nb\n\nc{ASSISTANT}<think>\n"


@pytest.mark.parametrize(
    ("last", "ending", "phase"),
    [
        ({"content": "<think>\nSo"}, "<think>\nSo", Phase.THOUGHT),
        ({"content": None, "reasoning_content": "So"}, "<think>\nSo", Phase.THOUGHT),
        ({"content": "<think>So</think>It"}, "<think>So</think>It", Phase.ANSWER),
        ({"content": "It", "reasoning": "So"}, "<think>\nSo\n</think>\n\nIt", Phase.ANSWER),
        ({"content": "It"}, "<think>\n\n</think>\n\nIt", Phase.ANSWER),
    ],
)
def test_a_message_being_continued_keeps_its_reasoning(render, last, ending, phase):
    messages = [*turns("a"), {"role": "assistant", **last}]
    assert render(messages) == (f"{BOS}{USER}a{ASSISTANT}{ending}", phase)


def test_a_template_that_turns_thinking_off_itself(render):
    source = (
        "{{ messages[0].content }}{{ '' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"
    )
    assert render("a", source, think="off")[0] == "a<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "list of messages"),
        (["hi"], r"messages\[0\] must have a role"),
        ([{"role": "robot", "content": "a"}], "role 'robot'"),
        ([{"role": "user"}], "no content"),
        (turns([{"type": "image_url"}]), "read only text"),
        (turns([{"text": "x"}]), "text parts"),
    ],
)
def test_bad_messages(render, messages, message):
    with pytest.raises(InputError, match=message):
        render(messages)


def test_a_late_system_message_leaves_the_turns_before_it_cached(tiny_model):
    hoisting = (
        "{{ bos_token }}{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    ) + TEMPLATE.removeprefix("{{ bos_token }}").replace("{% else %}{{ m.content }}", "")
    llm = LLM(tiny_model("qwen2"), chat_template=hoisting)
    params = SamplingParams(max_tokens=1)
    earlier = [CHAT[0], *turns("A long question. " * 9, "An answer.")]
    llm.chat([*earlier, *turns("c")], params)
    chat = [*earlier, {"role": "system", "content": "It is noon."}, *turns("c")]
    known = len(llm.prompter.prompt(earlier, SamplingParams(add_generation_prompt=False)).tokens)
    assert llm.chat(chat, params).usage.cached_tokens >= known > 100
    text = llm.tokenizer.decode(llm.prompter.prompt(chat).tokens)
    assert text.startswith(f"{BOS}Be brief.{USER}A") and f"{USER}It is noon.\n\nc" in text


@pytest.mark.parametrize(
    ("earlier", "kept"),
    [
        ({"content": "<think>\nHm, so"}, ""),
        ({"content": "Hm</think>b"}, "b"),
        ({"content": "", "reasoning_content": "Hm, so"}, ""),
        ({"content": "Write <think> and </think>."}, "Write <think> and </think>."),
        ({"content": "End with </think>.", "reasoning": "Hm"}, "End with </think>."),
    ],
)
def test_an_earlier_thought_is_left_out_and_a_quoted_tag_is_not(render, earlier, kept):
    messages = [*turns("a"), {"role": "assistant", **earlier}, *turns("c")]
    assert render(messages)[0] == f"{BOS}{USER}a{ASSISTANT}{kept}{EOS}{USER}c{ASSISTANT}<think>\n"


@pytest.mark.parametrize("form", [{}, {"regex": "Yes!*"}])
def test_a_reply_ends_with_the_templates_turn_whatever_the_configs_name(script, form):
    template = TEMPLATE.replace("eos_token", "'<|im_end|>'")
    said = ["Yes", "<|im_end|>", "!"]
    folder = script(["Hm"], said, template=template, tool_markers=["<|im_end|>"])
    reply = LLM(folder).chat("Go", SamplingParams(temperature=0, **form))
    assert (reply.text, reply.finish_reason) == ("Yes", "stop")
