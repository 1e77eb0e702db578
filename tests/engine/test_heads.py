"""A wrong draft head only lowers acceptance, so its logits and its acceptance are tested."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import gguf_files, heads, oracle, tiny
from support.shell import finback

from finback import LLM, InputError, SamplingParams
from finback.engine.speculation.head_tree import PassCosts
from finback.hub.heads import stored_path
from finback.models.heads.trained import HeadFile

PROMPT = tiny.tokens(60)
GREEDY = SamplingParams(max_tokens=7, temperature=0, ignore_eos=True)
VOCABULARY = [token for token in range(tiny.TOKENS) if token % 3]
EXACT = {"precision": "fp32", "max_num_batched_tokens": 24}


def drafted(llm, monkeypatch, tokens):
    """Returns some rows of a head's logits for its `tokens`, each with its text and drafts."""
    heard = heads.hear_drafts(llm, monkeypatch)
    llm.generate([PROMPT], GREEDY)
    assert max(len(drafts) for _, drafts, _ in heard) > 0
    # The torch runner puts a reduced vocabulary's logits at their tokens.
    own = [(*given, x if len(x) == len(tokens) else x[tokens]) for *given, x in heard]
    return own[:: 1 + len(own) // 8]


@pytest.mark.parametrize(
    ("layout", "family", "flags"),
    [
        ("original", "smollm3", {}),
        ("original", "gpt-oss", {"norm_before_fc": True}),
        ("speculators", "qwen3-moe", {"norm_before_residual": True}),
        ("speculators", "smollm3", {"fc_norm": True, "norm_output": True}),
        ("deepspec", "qwen3-moe", {"qk_norm": True}),
        ("gguf", "smollm3", {"norm_before_residual": True, "norm_before_fc": True}),
    ],
)
def test_eagle3_gives_the_logits_of_its_published_maths(
    tiny_model, eager_drafts, monkeypatch, tmp_path, runner, layout, family, flags
):
    model = oracle.model(folder := tiny_model(family))
    rows, layers = model.config.vocab_size, model.config.num_hidden_layers
    tokens, taps = VOCABULARY, [0, 1, layers - 1]
    if layout == "deepspec":
        tokens, taps = list(range(rows)), [1, 2, 3, 1, 2]
    head = heads.Eagle3(model.config.hidden_size, taps, tokens, **flags)
    with LLM(folder, draft_model=head.save(tmp_path, layout, rows), runner=runner, **EXACT) as llm:
        llm.generate([[*PROMPT[:40], 7]], SamplingParams(max_tokens=1))  # a prefix to reuse
        found = drafted(llm, monkeypatch, tokens)
    for text, drafts, logits in found:
        with torch.no_grad():
            outputs = model(torch.tensor([text[:-1]]), output_hidden_states=True)
            states = head.fuse(outputs.hidden_states)
            for depth in range(1 + len(drafts)):
                following = model.model.embed_tokens(torch.tensor([text[1:] + drafts[:depth]]))
                wanted, own = head(states, following)
                states = torch.cat([states, own[:, -1:]], 1)
        assert oracle.relative_error(logits, wanted[0, -1].numpy()) < 1e-4


def test_a_trained_head_runs_as_it_was_trained(
    tiny_model, eager_drafts, monkeypatch, tmp_path, runner
):
    model = oracle.model(folder := tiny_model("qwen2"))
    path, network, examples = heads.random_head(LLM(folder, lazy=True), tmp_path / "h.safetensors")
    with LLM(folder, draft_model=path, runner=runner, **EXACT) as llm:
        found = drafted(llm, monkeypatch, examples.tokens)

    def normed(x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    for text, drafts, logits in found:
        with torch.no_grad():
            states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
            scaled = normed(torch.stack([states[i][0, -1] for i in (0, 1, -1)])) * examples.scales
            context, state = scaled[:-1].flatten(), scaled[-1]
            for depth, token in enumerate([text[-1], *drafts]):
                token = normed(model.model.embed_tokens.weight[token])
                state, context = network(state, token, context, lambda x: x, is_first=depth == 0)
            wanted = network.logits(state, examples.output, torch.arange(len(examples.tokens)))
        assert oracle.relative_error(logits, wanted.numpy()) < 1e-4


@pytest.mark.parametrize("kind", ["trained", "EAGLE-3"])
@pytest.mark.parametrize("family", ["qwen2-256", "gpt-oss"])
def test_a_head_changes_no_bit_of_a_quantised_models_logits(
    tiny_model, eager_drafts, home, tmp_path, family, kind
):
    plain = LLM(folder := tiny_model(family), lazy=True, method="none")
    if kind == "trained":
        head = heads.random_head(plain, tmp_path / "h.safetensors")[0]
    else:
        head = heads.Eagle3(plain.config.hidden_size, [1, 0], VOCABULARY)
        head = head.save(tmp_path / "head", "original", plain.config.vocab_size)
    params = SamplingParams(max_tokens=40, seed=1, temperature=0.7, logprobs=3, ignore_eos=True)
    with LLM(folder, draft_model=head) as llm, plain:  # the first also calibrates and packs
        [reply], [wanted] = (each.generate([PROMPT], params) for each in (llm, plain))
    assert reply.logprobs == wanted.logprobs and reply.timings.drafted_tokens > 0


def test_a_trained_eagle3_head_is_accepted_more_often_than_ngrams(
    leapfrog, eager_drafts, tmp_path, runner
):
    model, tokens = oracle.model(leapfrog), list(range(heads.CYCLE))
    head = heads.Eagle3(model.config.hidden_size, [0, 1], tokens)
    optimizer, rng = torch.optim.Adam(head.parameters(), 1e-2), np.random.default_rng(0)
    for _ in range(60):
        text, loss = torch.tensor(heads.leapfrog_texts(rng, 12, 20)), 0
        with torch.no_grad():
            hidden_states = model(text, output_hidden_states=True).hidden_states
        states = head.fuse(hidden_states)
        for depth in (1, 2):
            logits, states = head(states[:, :-1], hidden_states[0][:, depth:])
            loss += torch.nn.functional.cross_entropy(logits[:, :-1].mT, text[:, depth + 1 :])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    path = head.save(tmp_path, "original", model.config.vocab_size)
    with_head, without = (
        heads.tokens_a_step(leapfrog, runner=runner, **options)
        for options in ({"draft_model": path}, {"method": "ngram"})
    )
    assert with_head > 2.5 and without < 1.5


def test_a_head_that_does_not_help_is_seldom_run(tiny_model, eager_drafts, monkeypatch, tmp_path):
    folder = tiny_model("qwen2")
    path = heads.random_head(LLM(folder, lazy=True), tmp_path / "h.safetensors")[0]
    params = SamplingParams(max_tokens=300, seed=0, temperature=2, ignore_eos=True)
    monkeypatch.setattr(PassCosts, "share", lambda *_: 0.03)
    with LLM(folder, draft_model=path) as llm:
        heard = heads.hear_drafts(llm, monkeypatch)
        llm.generate([PROMPT], params)
    late = [text for text, _, _ in heard if len(text) > len(PROMPT) + 100]
    assert 0 < len(late) < 80  # of 200 steps; it is still tried now and then


@pytest.fixture
def stored(tiny_model, home):
    """A tiny model, with a head where `finback train-head` would have left it."""
    llm = LLM(folder := tiny_model("llama-even"), lazy=True)
    path = heads.random_head(llm, home.parent / "head.safetensors")[0]
    target = stored_path(folder.name, llm.config, HeadFile(path).config.model_digest)
    target.parent.mkdir(parents=True)
    return folder, shutil.move(path, target)


def test_a_stored_head_is_used_in_any_precision_and_from_gguf(
    stored, eager_drafts, monkeypatch, tmp_path
):
    folder, _ = stored
    file = gguf_files.write(folder, tmp_path / "model.gguf")
    for model, options in ((folder, {}), (folder, {"precision": "bf16"}), (file, {})):
        with LLM(model, **options) as llm, LLM(model, method="ngram", **options) as plain:
            assert (llm.plan.method, plain.plan.head) == ("head", None)
            heard = heads.hear_drafts(llm, monkeypatch)
            [reply], [wanted] = (each.generate([PROMPT], GREEDY) for each in (llm, plain))
        assert reply.token_ids == wanted.token_ids and heard
    assert LLM(folder, lazy=True, runner="torch", method="head").plan.head


def test_the_list_of_models_says_which_have_a_head(stored, tiny_model, tmp_path):
    for name, folder in (("with", stored[0]), ("without", tiny_model("qwen3"))):
        (snapshots := tmp_path / "hub" / f"models--me--{name}" / "snapshots").mkdir(parents=True)
        tiny.copy(folder, snapshots / "main")
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    listed = json.loads(finback("models", "list", "--json", env=env).stdout)
    found = {model["source"]: model["head"] for model in listed}
    assert (found["me/with"], found["me/without"]) == ("trained", None)
    assert found["deepseek-ai/DeepSeek-R1-0528"] == "MTP"


def test_a_head_for_another_model_is_refused(stored, tiny_model, tmp_path):
    def fine_tune(tensors):
        tensors["model.layers.1.input_layernorm.weight"] *= 1.02

    folder, path = stored
    tiny.edit_weights(tuned := tiny.copy(folder, tmp_path / "tuned"), fine_tune)
    for other in (tuned, tiny_model("qwen3")):
        assert LLM(other, lazy=True).plan.method == "ngram"
        with pytest.raises(InputError, match="is a head for 'tiny'"):
            LLM(other, draft_model=path)
    eagle = heads.Eagle3(64, [0, 1], VOCABULARY).save(tmp_path / "eagle", "original", tiny.TOKENS)
    with pytest.raises(InputError, match=r"fc.weight has the shape \[64, 128\], but"):
        LLM(folder, draft_model=eagle)
    deep = heads.Eagle3(96, [0, 9], VOCABULARY).save(tmp_path / "deep", "gguf", tiny.TOKENS)
    with pytest.raises(InputError, match=r"reads the layers \[0, 9\], but the model has 2"):
        LLM(folder, draft_model=deep)


def _with_metadata(path, **changes):
    metadata = HeadFile(path)._metadata | changes
    save_file(load_file(path), path, metadata)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "its checksum is wrong"),
        (lambda path: _with_metadata(path, config=json.dumps({})), "its config cannot be read"),
        (lambda path: _with_metadata(path, version="2"), "format version '2'"),
        (lambda path: save_file(load_file(path), path), "is not a head"),
    ],
)
def test_a_damaged_head_gets_one_clear_message(stored, caplog, damage, cause):
    folder, path = stored
    damage(path)
    with pytest.raises(InputError, match=cause) as refusal:
        LLM(folder, draft_model=path)
    assert str(path) in str(refusal.value)
    # One that nobody asked for must not stop the model.
    assert LLM(folder, lazy=True).plan.method == "ngram"
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert cause in warning and "runs without that head" in warning


def test_the_shell_names_a_damaged_head_in_one_line(stored):
    folder, path = stored
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    done = finback("run", folder, "Hi", "--draft-model", path, status=2)
    assert done.stderr.count("\n") == 1 and "is damaged" in done.stderr and not done.stdout


def test_an_eagle3_head_that_is_only_a_pickle_is_refused(tiny_model, tmp_path):
    heads.Eagle3(96, [0, 1], VOCABULARY).save(tmp_path, "original", tiny.TOKENS)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="is a pickle"):
        LLM(tiny_model("qwen2"), draft_model=tmp_path)
