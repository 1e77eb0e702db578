import json

import onnx
import pytest
from support import tiny
from support.shell import finback

from finback import LLM, FinbackError, InputError, SamplingParams, build
from finback.formats.onnx.settings import overlaid
from finback.formats.onnx.variants import choose, find_variants

CPU, GPU = "cpu_and_mobile/cpu-int4-rtn-block-32-acc-level-4", "gpu/gpu-int4-rtn-block-32"
PUBLISHED = [
    f"deepseek-r1-distill-qwen-{size}/{kind}/{file}"
    for size in ("7B", "1.5B")
    for kind in (GPU, CPU)
    for file in ("genai_config.json", "model.onnx")
]
COMMUNITY = [
    f"onnx/model{kind}.onnx" for kind in ("", "_bnb4", "_fp16", "_q4", "_q4f16", "_quantized")
]


@pytest.mark.parametrize(
    ("files", "within", "device", "precision", "chosen"),
    [
        (PUBLISHED, "", "auto", None, f"deepseek-r1-distill-qwen-1.5B/{CPU}"),
        (PUBLISHED, "", "dml", None, f"deepseek-r1-distill-qwen-1.5B/{GPU}"),
        (
            PUBLISHED,
            "deepseek-r1-distill-qwen-7B",
            "cpu",
            "int4",
            f"deepseek-r1-distill-qwen-7B/{CPU}",
        ),
        (COMMUNITY, "", "cpu", None, "onnx/model_q4.onnx"),
        (COMMUNITY, "onnx", "cpu", "int8", "onnx/model_quantized.onnx"),
        (COMMUNITY, "", "cpu", "fp32", "onnx/model.onnx"),
        (COMMUNITY, "onnx/model_bnb4.onnx", "cpu", None, "onnx/model_bnb4.onnx"),
    ],
)
def test_which_variant_is_chosen(files, within, device, precision, chosen):
    assert choose(find_variants(files, within), "repo", device, precision).name == chosen


def test_a_precision_that_no_variant_has():
    with pytest.raises(InputError, match=r"no bf16 variant.*onnx/model_q4\.onnx"):
        choose(find_variants(COMMUNITY, ""), "repo", "cpu", "bf16")


@pytest.fixture
def built(script, tmp_path):
    return build(script(["Hm"], ["Yes"]), tmp_path / "mödel", precision="fp32", max_model_len=512)


def test_an_export_without_a_genai_config(built):
    (built / "genai_config.json").unlink()
    (built / "onnx").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        (built / name).rename(built / "onnx" / name)
    for path in (built, built / "onnx", built / "onnx/model.onnx"):
        for runner in ("native", "onnxruntime"):
            reply = LLM(path, runner=runner).chat("Well?")
            assert (reply.reasoning, reply.text) == ("Hm", "Yes")


def test_the_model_cards_command_line(built):
    template = "<|begin▁of▁sentence|><|User|>{input}<|Assistant|>"
    done = finback("chat", "-m", built, "-e", "cpu", "--chat_template", template, stdin="a\nb\n")
    assert done.stdout == "Yes\nYes\n"


def test_verbose_says_why_a_graph_is_not_lifted(script, tmp_path):
    folder = build(script(["Hm"], ["Yes"]), tmp_path / "out", pipeline=True, max_model_len=512)
    done = finback("run", folder, "?", "--verbose")
    assert done.stdout == "Yes\n" and "is not lifted: it is a pipeline" in done.stderr


def settings(**overlay):
    def edit(folder):
        path = folder / "genai_config.json"
        tiny.write_json(path, overlaid(json.loads(path.read_bytes()), overlay))

    return edit


def decoder(**overlay):
    return settings(model={"decoder": overlay})


def relocate(location):
    def edit(folder):
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    return edit


def cut(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


def link_outside(folder):
    outside = (folder / "model.onnx.data").rename(folder.parent / "elsewhere")
    (folder / "model.onnx.data").symlink_to(outside)


LFS = b"version https://git-lfs.github.com/spec/v1\n"
DAMAGE = {
    "has no model.onnx.data": lambda folder: (folder / "model.onnx.data").unlink(),
    "model.onnx.data has 1000 bytes": cut("model.onnx.data", 1000),
    "model.onnx is truncated": cut("model.onnx", 1000),
    "model.onnx.data is a Git LFS pointer": lambda f: (f / "model.onnx.data").write_bytes(LFS),
    "model.onnx is a Git LFS pointer": lambda f: (f / "model.onnx").write_bytes(LFS),
    "refers to ../weights": relocate("../weights"),
    "refers to /weights": relocate("/weights"),
    "leads outside the model's folder, to": link_outside,
    "filename is '../model.onnx'": decoder(filename="../model.onnx"),
    "custom_ops_library would load native code": decoder(
        session_options={"custom_ops_library": "a.so"}
    ),
    "genai_config.json: model.decoder.head_size should be a valid integer": decoder(head_size="16"),
    "genai_config.json: search.top_k should be": settings(search={"top_k": 1.5}),
    "genai_config.json: search.top_p should be": settings(search={"top_p": 7}),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_clear_refusal(built, message):
    DAMAGE[message](built)
    for runner in ("native", "onnxruntime"):
        with pytest.raises(InputError, match=message):
            LLM(built, runner=runner)


def test_an_unknown_key_warns_and_search_gives_the_defaults(built, caplog):
    search = {"max_length": 100, "min_length": 90, "fancy": 1, "diversity_penalty": 0.5}
    settings(search=search)(built)
    llm = LLM(built)
    assert llm.chat("?").usage.total_tokens >= 90 and llm.context == 100
    assert llm.chat("?", SamplingParams(min_length=0)).text == "Yes"
    assert "search.fancy is unknown" in caplog.text
    assert "diversity_penalty has no effect" in caplog.text


@pytest.mark.parametrize(
    ("device", "package"), [("cuda", "onnxruntime-gpu"), ("dml", "onnxruntime-directml")]
)
def test_a_provider_that_is_not_installed_never_means_a_silent_cpu_run(
    built, caplog, device, package
):
    with pytest.raises(FinbackError, match=f"pip install {package}"):
        LLM(built, device=device)
    decoder(session_options={"provider_options": [{device: {}}]})(built)
    caplog.set_level("INFO", "finback")
    assert LLM(built).chat("?").text == "Yes" and "it runs on the CPU" in caplog.text
