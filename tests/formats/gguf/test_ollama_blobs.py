"""The gpt-oss and GLM-4.7-Flash files that Ollama's own converter wrote.

Their keys and tensor names follow convert/ and llama/compat/ in Ollama's source.
"""

import re
import struct

import gguf
import numpy as np
import pytest
from support import chat_formats, gguf_files, oracle, scripted, shared, tiny
from support.gguf_files import Type

from finback import LLM, SamplingParams
from finback.chat.go_template import to_jinja

TOKENS = tiny.tokens(70)


def as_ollamas(keys, theirs, ours):
    for key in [key for key in keys if key.startswith(f"{theirs}.")]:
        keys[key.replace(theirs, ours)] = keys.pop(key)
    keys |= {"general.architecture": ours, "tokenizer.ggml.eos_token_ids": [493, 7, 8]}
    del keys["tokenizer.chat_template"]


def as_gptoss(keys, tensors):
    as_ollamas(keys, "gpt-oss", "gptoss")
    keys["tokenizer.ggml.pre"] = "default"
    del keys["gptoss.rope.scaling.type"]
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
    for name in list(tensors):
        tensors[re.sub("|".join(names), lambda found: names[found[0]], name)] = tensors.pop(name)


def as_first_gptoss(keys, tensors):
    """Its first release fuses QKV, interleaves gate and up, and keeps OpenAI's order of nibbles."""
    as_gptoss(keys, tensors)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)
    for name in [name for name in tensors if "gate_exps" in name]:
        pair = np.stack([tensors.pop(name), tensors.pop(name.replace("gate", "up"))], 2)
        tensors[name.replace("gate", "gate_up")] = pair.reshape(len(pair), -1, *pair.shape[3:])
    for name in [name for name in tensors if name.endswith("_exps.weight")]:
        data = gguf.quantize(np.ascontiguousarray(tensors[name]), Type.MXFP4)
        records = data.reshape(-1, 17)
        codes = np.hstack([records[:, 1:] & 15, records[:, 1:] >> 4])
        records[:, 1:] = codes[:, 0::2] | codes[:, 1::2] << 4
        tensors[name] = records.reshape(data.shape)


def as_glm4moelite(keys, _):
    for part in ("key", "value"):
        plain, mla = (f"deepseek2.attention.{part}_length{end}" for end in ("", "_mla"))
        keys[plain], keys[mla] = keys[mla], keys[plain]
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
    del keys["deepseek2.expert_group_count"], keys["deepseek2.expert_group_used_count"]
    as_ollamas(keys, "deepseek2", "glm4moelite")


@pytest.mark.parametrize(
    ("name", "edit"), [("gpt-oss-even", as_gptoss), ("glm-even", as_glm4moelite)]
)
def test_a_blob_is_the_model_of_transformers(source, tmp_path, name, edit, caplog):
    llm = LLM(gguf_files.write(source(name), tmp_path / "blob", Type.F32, edit=edit))
    assert oracle.relative_error(llm.logits(TOKENS), oracle.logits(source(name), TOKENS)) < 1e-4
    assert {7, 8} <= set(llm.model.end_tokens) and "not used" not in caplog.text


def test_the_first_gpt_oss_blob_equals_llama_cpps_file(source, tmp_path, runner):
    folder = source("gpt-oss-even")
    blob = gguf_files.write(folder, tmp_path / "blob", Type.MXFP4, edit=as_first_gptoss)
    # The gguf package cannot write Ollama's type 4, so it replaces 39 after each stack's shape.
    stack = re.compile(rb"(_exps\.weight\x03\0\0\0.{24})\x27\0\0\0", re.DOTALL)
    data, count = stack.subn(lambda found: found[1] + struct.pack("<I", 4), blob.read_bytes())
    blob.write_bytes(data)
    usual = gguf_files.write(folder, tmp_path / "m.gguf", Type.MXFP4)
    ours, theirs = (LLM(file, runner=runner).logits(TOKENS) for file in (blob, usual))
    assert count == 4 and np.array_equal(ours, theirs)


def test_gpt_oss_gets_its_own_pre_tokenizer(source, tmp_path):
    def named(keys, _):
        keys["tokenizer.ggml.pre"] = "gpt-4o"

    files = (
        gguf_files.write(source("gpt-oss-even"), tmp_path / edit.__name__, edit=edit)
        for edit in (as_gptoss, named)
    )
    ours, theirs = (LLM(file, lazy=True).model.checkpoint.tokenizer.definition() for file in files)
    assert ours == theirs


@pytest.mark.parametrize("switches", [{}, {"enable_thinking": False}, {"clear_thinking": False}])
@pytest.mark.parametrize("tools", [None, chat_formats.TOOLS * 2])
def test_glms_blob_gets_the_prompts_of_the_published_template(source, tmp_path, tools, switches):
    from transformers.utils.chat_template_utils import render_jinja_template

    published = shared.text("model-cards/GLM-4.7-Flash/chat_template.jinja")
    blob = gguf_files.write(source("glm-even"), tmp_path / "blob", edit=as_glm4moelite)
    calls = [{"function": {"name": "add", "arguments": {"a": [1, "é"], "b": "x y"}}}] * 2
    turn = [
        {"role": "user", "content": " Add. "},
        {"role": "assistant", "content": "", "reasoning_content": " Hm\n", "tool_calls": calls},
        *[{"role": "tool", "content": "3"}] * 2,
        {"role": "assistant", "content": "\nIt is 3. "},
    ]
    chat = [{"role": "system", "content": "Be brief."}, *turn, *turn]
    chats = [chat[:length] for length in range(1, len(chat) + 1)]
    ours, theirs = (
        render_jinja_template(chats, tools, None, source, add_generation_prompt=True, **switches)[0]
        for source in (LLM(blob, lazy=True).prompter.source, published)
    )
    assert ours == theirs


def test_a_go_template_for_harmony_writes_earlier_calls_itself(tmp_path):
    template = """{{ range .Tools }}{{ .Function.Name }}{{ end }}{{ range .Messages }}
{{- range .ToolCalls }}<|start|>assistant<|channel|>commentary to=functions.{{ .Function.Name }}
{{- " " }}<|constrain|>json<|message|>{{ .Function.Arguments }}<|call|>
{{- else }}<|start|>{{ or .ToolName .Role }}<|message|>{{ .Content }}<|end|>{{ end }}{{ end }}"""
    folder = scripted.save_scripts(
        tmp_path, chat_formats.markers("gpt-oss"), to_jinja(template), []
    )
    call = {"id": "1", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "1", "content": "3"})
    llm = LLM(folder, lazy=True)
    prompt = llm.prompter.prompt(chat, SamplingParams(tools=chat_formats.TOOLS))
    assert llm.tokenizer.decode(prompt.tokens).endswith(
        "Q<|end|><|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json"
        '<|message|>{"a":1}<|call|><|start|>add<|message|>3<|end|>'
    )
