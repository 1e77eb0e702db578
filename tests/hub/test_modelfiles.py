"""What an Ollama model brings beside its GGUF file."""

import json

import pytest
from support import gguf_files, scripted
from support.gguf_files import Type

from finback import LLM, InputError, SamplingParams
from finback.chat.go_template import to_jinja
from finback.chat.template import JinjaTemplate

CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R")]
]
LIKE_ITS_OWN = """{{ .System }}
{{- range .Messages }}
{{- if eq .Role "user" }}<｜User｜>{{ .Content }}
{{- else if eq .Role "assistant" }}<｜Assistant｜>{{ .Content }}<｜end▁of▁sentence｜>{{ end }}
{{- end }}<｜Assistant｜>"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = scripted.save(tmp_path_factory.mktemp("script"), ["Hm"], ["Yes", " no"], loop=True)
    return gguf_files.write(folder, folder / "model.gguf", Type.F16)


@pytest.fixture
def create(file, tmp_path, monkeypatch):
    def create(name="mine:latest", options=None, **layers):
        gguf_files.add_to_ollama(tmp_path, name, file, **layers)
        return LLM(name, lazy=True, **options or {})

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return create


def prompt(llm, chat="Q"):
    return llm.tokenizer.decode(llm.prompter.prompt(chat).tokens[1:])


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ if .System }}[{{ .System }}]{{ end }}<{{ .Prompt }}>{{ .Response }};", "[S]<Q>A;<R>"),
        ("Ask: {{ .Prompt }}\nSay:", "Ask: Q\nSay:AAsk: R\nSay:"),
        ("{{ range $i, $m := .Messages }}{{ $i }}{{ $m.Content }} {{ end }}", "0S 1Q 2A 3R "),
        ('{{ $n := "" }}{{ range .Messages }}{{ $n = .Role }}{{ end }}{{ $n }}', "user"),
        ("a {{- /* }} */ -}} b {{ len .Messages | json }} {{ `{{` }}{% raw", "ab 4 {{{% raw"),
        ("{{ (index .Messages 1).Content }}{{ with .Tools }}x{{ else }}y{{ end }}", "Qy"),
        ("{{ range slice .Messages 1 3 }}{{ .Content }}{{ $.System }}{{ end }}", "QSAS"),
        ('{{ range .Messages }}{{ if eq .Role "a" "user" }}{{ break }}{{ end }}.{{ end }}', "."),
        ('{{ printf "%s, %d" .System (len .Messages) }}', "S, 4"),
        ("{{ if and .Messages (not .Tools) (gt (len .System) 0) }}yes{{ end }}", "yes"),
    ],
)
def test_go_templates_render_as_in_go(llm, source, text):
    assert JinjaTemplate(to_jinja(source), llm.tokenizer).render(CHAT) == text


def test_go_templates_see_tools_and_efforts_as_ollamas_gpt_oss_template_needs():
    from transformers.utils.chat_template_utils import render_jinja_template

    template = """{{ if and .IsThinkSet .Think }}[{{ .ThinkLevel }}]{{ end }}
{{- range .Tools }}{{ range $name, $p := .Function.Parameters.Properties }}
{{- $name }}:{{ $p | toTypeScriptType }}:{{ if $p.Type }}{{ len $p.Type }}{{ index $p.Type 0 }}
{{- end }};{{ end }}{{ end }}
{{- range .Messages }}{{ .ToolName }}{{ .Content }}{{ end }}"""
    properties = {"a": {"type": "integer"}, "b": {"type": ["array", "null"]}}
    properties["c"] = {"anyOf": [{"type": "string"}, {}]}
    tool = {"function": {"name": "add", "parameters": {"properties": properties}}}
    call = {"id": "1", "function": {"name": "add", "arguments": {}}}
    chat = [CHAT[1], CHAT[2] | {"tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "1", "content": "=3"})
    variables = {"tools": [tool], "enable_thinking": True, "reasoning_effort": "high"}
    [text], _ = render_jinja_template([chat], chat_template=to_jinja(template), **variables)
    assert text == "[high]a:number:1integer;b:any[] | null:2array;c:string | any:;QAadd=3"


def test_a_template_of_its_own_is_used_with_its_system_prompt_once(create):
    llm = create(template="{{ .System }}<｜User｜>Say: {{ .Prompt }}<｜Assistant｜>", system="Be.")
    assert prompt(llm) == "Be.<｜User｜>Say: Q<｜Assistant｜>"
    assert llm.chat("Q", SamplingParams(max_tokens=30)).text.startswith("Yes no")


@pytest.mark.parametrize("template", [LIKE_ITS_OWN, "{{ .Prompt }}", ""])
def test_a_copy_of_the_files_template_gives_way_to_it(create, file, template):
    assert create(template=template).prompter.source == LLM(file, lazy=True).prompter.source


@pytest.mark.parametrize(
    "source", ['{{ printf "%q" .Prompt }}', "{{ if .System }}", "{{ end }}", "{{ .A"]
)
def test_a_template_that_cannot_be_honoured_is_refused_by_name(create, source):
    with pytest.raises(InputError, match=r"TEMPLATE of Ollama's mine:latest.*--chat-template"):
        create(template=source)
    assert "Q!" in prompt(create(template=source, options={"chat_template": "..{input}!"}))
    assert "<｜User｜>Q" in prompt(create("deepseek-r1:7b", template=source))


def test_a_system_prompt_that_the_template_writes_itself_is_not_repeated(create):
    template = "I am Phi.{% for m in messages %}{{ m.content }}{% endfor %}"
    assert (
        prompt(create(system="I am Phi.", options={"chat_template": "." + template}))
        == "I am Phi.Q"
    )


def test_examples_go_before_the_chat_and_after_its_system_prompt(create):
    llm = create(messages=json.dumps([{"role": "user", "content": "X"}, CHAT[2]]), system="Be.")
    assert prompt(llm, CHAT[:2]).startswith(
        "S<｜User｜>X<｜Assistant｜>A<｜end▁of▁sentence｜><｜User｜>Q"
    )
    assert prompt(llm).startswith("Be.<｜User｜>X")
    with pytest.raises(InputError, match="not a list of messages"):
        create(messages="{}")


def test_its_length_and_its_penalty_are_defaults(create):
    llm = create(params=json.dumps({"num_predict": 20, "repeat_penalty": 1.1}))
    assert [len(llm.chat("Q", SamplingParams(max_tokens=n)).token_ids) for n in (None, 25)] == [
        20,
        25,
    ]
    sampling = llm.requests.resolver.sampling(SamplingParams())
    assert (sampling.repetition_penalty, sampling.penalty_window) == (1.1, 64)
