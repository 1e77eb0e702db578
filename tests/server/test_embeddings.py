"""Embeddings, beside sentence-transformers and transformers."""

import shutil

import numpy as np
import ollama
import openai
import pytest
from support import gguf_files, tiny
from support.server import serve

from finback import LLM, Embedder, FinbackError, InputError

TEXTS = ["A cat sat.", "Zürich liegt am See. 你好", "x", "The sky is blue because of light. " * 60]
END = "<｜end▁of▁sentence｜>"


def save_modules(folder, mode, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" * bool(i),
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(kinds)
    ]
    tiny.write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    tiny.write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True})


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    """all-MiniLM-L6-v2 with its ONNX graph, and the vectors that sentence-transformers gives."""
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        files = ["*.json", "*.safetensors", "vocab.txt"]
        original = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
        graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"needs all-MiniLM-L6-v2 from the Hub: {error}")
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("embedders") / "minilm"
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    (folder / "onnx").mkdir()
    shutil.copy(graph, folder / "onnx")
    return folder, SentenceTransformer(original, device="cpu").encode(TEXTS)


@pytest.fixture(scope="module")
def qwen3(tiny_model, tmp_path_factory):
    """A tiny Qwen3 saved as Qwen3-Embedding is, and the vectors that transformers gives."""
    import tokenizers
    import torch
    import transformers

    folder = tiny.copy(tiny_model("qwen3-even"), tmp_path_factory.mktemp("embedders") / "qwen3")
    model = transformers.AutoModel.from_pretrained(folder)
    model.save_pretrained(folder)  # with no lm_head, and no prefix on its tensors
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {END}", special_tokens=[(END, tiny.MARKERS.eos)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    save_modules(folder, "lasttoken", "Normalize")
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(t).ids]))[0][0, -1] for t in TEXTS[:3]]
    return folder, torch.nn.functional.normalize(torch.stack(states)).numpy()


@pytest.fixture(scope="module")
def qwen3_gguf(tiny_model, tmp_path_factory):
    def as_embedder(keys, tensors):
        keys["qwen3.pooling_type"] = 3
        keys |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
        tensors.pop("output.weight", None)

    file = tmp_path_factory.mktemp("embedders") / "qwen3.gguf"
    return gguf_files.write(tiny_model("qwen3-even"), file, gguf_files.Type.F32, edit=as_embedder)


def cosine(ours, theirs):
    return (np.asarray(ours) * theirs).sum(1).min()


def test_minilm_gives_the_vectors_of_sentence_transformers(minilm):
    with Embedder(minilm[0]) as embedder:
        print(f"cosine: {cosine(embedder.embed(TEXTS), minilm[1]):.7f}")
        assert cosine(embedder.embed(TEXTS), minilm[1]) > 0.9999  # the last text is cut, as there
        assert cosine(embedder.embed(TEXTS[2]), minilm[1][2:3]) > 0.9999
        assert embedder.embed([]).shape == (0, 384)
        with pytest.raises(InputError, match=r"Text 3 is longer than .* 256 tokens"):
            embedder.embed(TEXTS, truncate=False)


def test_an_encoder_pools_as_its_files_say_and_is_never_guessed_at(minilm, tmp_path):
    folder = tiny.copy(minilm[0], tmp_path / "m")
    save_modules(folder, "cls_token")
    by_cls = Embedder(folder).embed(TEXTS)
    assert cosine(by_cls, minilm[1]) < 0.9
    save_modules(folder, "mean_tokens", "Dense")
    with pytest.raises(InputError, match="Dense module"):
        Embedder(folder)
    (folder / "modules.json").unlink()
    with pytest.raises(InputError, match="does not say how it pools"):
        Embedder(folder)
    assert cosine(Embedder(folder, pooling="cls").embed(TEXTS[:3]), by_cls[:3]) > 0.9999


def test_a_decoder_gives_the_last_hidden_state_of_transformers(qwen3, qwen3_gguf, runner):
    folder, wanted = qwen3
    for model in (folder, qwen3_gguf):
        with Embedder(model, precision="fp32", runner=runner) as embedder:
            np.testing.assert_allclose(embedder.embed(TEXTS[:3]), wanted, atol=1e-4)


@pytest.mark.parametrize(("precision", "least"), [(None, 0.995), ("int4", 0.8)])
def test_a_quantised_decoder_stays_close(qwen3, precision, least):
    assert cosine(Embedder(qwen3[0], precision=precision).embed(TEXTS[:3]), qwen3[1]) > least


def test_each_kind_of_model_refuses_the_work_of_the_other(qwen3_gguf, tiny_model, tmp_path):
    with pytest.raises(InputError, match="is an embedding model"):
        LLM(qwen3_gguf)
    with pytest.raises(InputError, match="is no embedding model"):
        Embedder(tiny_model("qwen2"))
    encoder = gguf_files.write(
        tiny_model("qwen3-even"),
        tmp_path / "e.gguf",
        edit=lambda keys, _: keys.update({"general.architecture": "bert", "bert.pooling_type": 1}),
    )
    with pytest.raises(InputError, match=r"encoder.*ONNX"):
        Embedder(encoder)
    (closed := Embedder(qwen3_gguf)).close()
    with pytest.raises(FinbackError, match="closed"):
        closed.embed("x")


def test_real_clients_on_all_three_routes(qwen3, qwen3_gguf, tiny_model):
    name, chat, wanted = str(qwen3_gguf), str(tiny_model("qwen2")), qwen3[1]
    with serve([name, chat]) as server:
        client, theirs = server.openai(), server.ollama()
        for form in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
            reply = client.embeddings.create(model=name, input=TEXTS[:3] * 20, **form)
            assert cosine([row.embedding for row in reply.data], np.tile(wanted, (20, 1))) > 0.9999
        assert cosine(theirs.embed(name, TEXTS[:3]).embeddings, wanted) > 0.9999
        assert cosine([theirs.embeddings(name, TEXTS[0]).embedding], wanted[:1]) > 0.9999
        [short] = theirs.embed(name, TEXTS[0], dimensions=8).embeddings
        np.testing.assert_allclose(short, wanted[0, :8] / np.linalg.norm(wanted[0, :8]), atol=1e-3)
        assert theirs.embed(name, "").embeddings == []
        assert theirs.show(name).capabilities == ["embedding"]

        with pytest.raises(ollama.ResponseError, match="longer than"):
            theirs.embed(name, "a b " * 9999, truncate=False)
        with pytest.raises(openai.BadRequestError, match="token ids"):
            client.embeddings.create(model=name, input=[[1, 2]])
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model=name, input="x", dimensions=9999)
        with pytest.raises(ollama.ResponseError, match="is an embedding model"):
            theirs.generate(name, "Hi")
        unnamed = server.call("/v1/completions", {"prompt": "x", "max_tokens": 1})
        assert unnamed.json["model"] == chat


def test_a_server_of_one_encoder(minilm):
    with serve(minilm[0]) as server:
        reply = server.call("/v1/embeddings", {"input": TEXTS}).json
        assert cosine([row["embedding"] for row in reply["data"]], minilm[1]) > 0.9999
        assert server.call("/health").status == server.call("/metrics").status == 200
        assert server.call("/v1/completions", {"prompt": "x"}).status == 404
