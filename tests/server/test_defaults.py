"""What a user leaves out, or sets once, is the same through every door."""

import json

import psutil
from support import tiny
from support.server import serve
from support.shell import finback

from finback import LLM, SamplingParams

OWN = {"temperature": 1.7, "top_k": 7, "top_p": 0.75, "repetition_penalty": 1.3}


def test_the_models_own_sampling_holds_in_python_in_the_shell_and_on_each_route(folder, llm):
    tiny.edit_json(folder / "generation_config.json", do_sample=True, **OWN)
    given = {"seed": 3, "max_tokens": 30, "think": "off"}
    wanted = llm.chat("Hi", SamplingParams(**given, **OWN))
    for name in OWN:  # each of them matters
        others = {key: value for key, value in OWN.items() if key != name}
        assert llm.chat("Hi", SamplingParams(**given, **others)).text != wanted.text

    assert LLM(folder).chat("Hi", SamplingParams(**given)).text == wanted.text
    flags = [word for name, value in given.items() for word in (f"--{name}", value)]
    assert json.loads(finback("run", folder, "Hi", "--json", *flags).stdout)["text"] == wanted.text
    prompt = llm.prompter.prompt("Hi", SamplingParams(think="off")).tokens
    with serve(folder, "--threads", 3) as server:
        messages = [{"role": "user", "content": "Hi"}]
        [chat] = server.call("/v1/chat/completions", given | {"messages": messages}).json["choices"]
        [raw] = server.call("/v1/completions", given | {"prompt": prompt}).json["choices"]
        assert ", 3 threads," in server.log
    assert chat["message"]["content"] == wanted.text
    assert raw["text"] == llm.generate([prompt], SamplingParams(**given, **OWN))[0].text


def test_as_many_threads_compute_as_were_asked_for(tiny_model, llm):
    def started(threads):
        before = {thread.id for thread in psutil.Process().threads()}
        with LLM(tiny_model("qwen2"), threads=threads) as opened:
            opened.chat("Hi", SamplingParams(max_tokens=2))
            return len({thread.id for thread in psutil.Process().threads()} - before)

    assert (started(1), started(5)) == (1, 5)  # the engine's own is one of them
