"""The whole of `finback train-head`: record replies, fit a head to them, and measure its gain."""

import hashlib
import itertools
import logging
import random
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch

from finback import progress
from finback.api.llm import LLM
from finback.chat.messages import Messages
from finback.errors import FinbackError, InputError
from finback.files import storage
from finback.files.text import read_text
from finback.graph.graph import FINAL
from finback.hub.heads import stored_path
from finback.loading.heads import digest
from finback.models.heads.trained import HeadFile, TrainedHeadConfig, shape_of
from finback.models.llama import Llama
from finback.options import ModelOptions
from finback.options.training import TrainOptions
from finback.runners.backend import backend_of
from finback.training import gain
from finback.training.examples import Examples
from finback.training.fitting import fit, training_dtype
from finback.training.network import Network
from finback.training.recording import Recording, record, request_for
from finback.training.store import Store

log = logging.getLogger(__name__)

PROMPTS = Path(__file__).with_name("prompts.txt")  # model-written; no benchmark has any of them

_RECORDING_SHARE, _FITTING_SHARE = 0.65, 0.3  # of the time; the rest measures the gain
_HELD_OUT = 8  # prompts
_SAVE_SECONDS = 60  # between copies of the unfinished head
_WIDTH_MULTIPLE = 256  # which the fastest int4 kernel needs


@dataclass(frozen=True)
class Report:
    path: Path
    replies: int
    tokens: int
    without_head: gain.Speed
    with_head: gain.Speed


def train_head(
    model: str, what: ModelOptions, how: TrainOptions, prompts: Sequence[Messages] | None = None
) -> Report:
    """Trains a draft head on a model's replies to `prompts`, or to the built-in ones."""
    opener = partial(LLM, model, **what.chosen())
    llm, seconds = opener(lazy=True, method="none"), 60 * how.minutes
    config, checkpoint = llm.config, llm.planned.checkpoint
    if llm.plan.graph is None or not isinstance(config, Llama):
        raise InputError(f"{checkpoint.name} runs in ONNX Runtime, which cannot use a head.")
    if what.load_format == "dummy":
        raise InputError("Random weights say nothing that a head could learn. Drop --load-format.")
    taught, held_out = split_prompts(prompts)
    for prompt in (*taught, *held_out):
        request_for(llm, prompt, 0)  # a bad one is refused before any long work
    own_digest = digest(checkpoint, config)
    usual = stored_path(checkpoint.name, config, own_digest)
    path = _writable(Path(how.output).expanduser() if how.output else usual)
    folder = Path(how.work_dir).expanduser() if how.work_dir else None
    if is_temporary := not folder and prompts is None:
        folder = storage.home() / "training" / usual.stem

    with ExitStack() as stack:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            busy = FinbackError(f"Another run is using {folder}. Wait for it to end.")
            stack.enter_context(storage.sole_writer(folder / "run", busy))
        store = Store(folder, f"{own_digest} {hashlib.sha256(ascii(taught).encode()).hexdigest()}")
        with llm:
            recordings = _recorded(llm, taught, store, _RECORDING_SHARE * seconds)
        replies = len(recordings)
        device = torch.device("cuda" if llm.plan.gpu else "cpu")
        torch.set_num_threads(llm.plan.threads)
        weights, dtype = llm.planned.stored_weights(), training_dtype(device)
        examples = Examples(recordings, config, weights, llm.plan.vocabulary, dtype, device)
        del recordings
        head = head_config(llm, examples)
        network = _fitted(head, examples, device, store, _FITTING_SHARE * seconds)
        HeadFile.write(path, head, network.tensors(examples))
        store.forget_head()
        del examples, network
    if folder and is_temporary:
        shutil.rmtree(folder)

    log.info("Measuring the gain on prompts that the head has not seen.")
    without = partial(opener, method=backend_of(llm.plan.runner).default_method)
    openers = without, partial(opener, draft_model=str(path))
    rest = (1 - _RECORDING_SHARE - _FITTING_SHARE) * seconds
    speeds = gain.compare(openers, held_out, rest, fit=llm.plan.size.mapped)
    return Report(path, replies, head.trained_tokens, *speeds)


def head_config(llm: LLM, examples: Examples) -> TrainedHeadConfig:
    config, checkpoint = cast(Llama, llm.config), llm.planned.checkpoint
    width = -(-config.hidden_size // (2 * _WIDTH_MULTIPLE)) * _WIDTH_MULTIPLE
    return TrainedHeadConfig(
        model=Path(checkpoint.name).name,
        model_shape=shape_of(config),
        model_digest=digest(checkpoint, config),
        layer_taps=[0, *_layer_taps(llm)],
        width=width,
        intermediate_size=2 * width,
        num_blocks=1,
        vocab_size=len(examples.tokens),
        trained_tokens=len(examples.states),
    )


def split_prompts(prompts: Sequence[Messages] | None) -> tuple[list[Messages], list[Messages]]:
    """Returns the prompts to learn from and those to measure on, each in a fixed random order."""
    shuffled: list[Messages] = list(prompts or read_text(PROMPTS).splitlines())
    random.Random(0).shuffle(shuffled)
    if count := min(_HELD_OUT, len(shuffled) // _HELD_OUT):
        return shuffled[:-count], shuffled[-count:]
    return shuffled, split_prompts(None)[1]  # too few to spare any


def _layer_taps(llm: LLM) -> list[int]:
    layers = cast(Llama, llm.config).num_hidden_layers
    return [layers // 2, 3 * layers // 4]


def _writable(path: Path) -> Path:
    if path.suffix != ".safetensors" or path.is_dir():
        raise InputError(f"--output must be a file that ends in .safetensors, not {path}.")
    if path.exists() and path.parent != storage.home() / "heads":
        try:
            HeadFile(path)
        except InputError:
            raise InputError(f"{path} is not a head, so it is kept. Name another file.") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.partial_path(path).touch()  # a folder that is read-only must not fail only at the end
    storage.partial_path(path).unlink()
    return path


def _recorded(
    llm: LLM, prompts: Sequence[Messages], store: Store, seconds: float
) -> list[Recording]:
    """Returns the replies of earlier runs, and records more for the rest of `seconds`."""
    recordings, spent = store.recordings(), store.recorded_seconds
    if recordings:
        log.info("Resuming after %d replies, which took %.0f s.", len(recordings), spent)
    # Fitting holds the states in memory up to three times over.
    room = min(llm.plan.hardware.memory / 4, store.free_bytes / 2)
    room -= sum(each.states.nbytes for each in recordings)
    if spent >= seconds or room <= 0:
        return recordings
    done = {each.index for each in recordings}
    indices = (index for index in itertools.count() if index not in done)
    requests = ((i, request_for(llm, prompts[i % len(prompts)], i)) for i in indices)
    replies = record(llm, (*_layer_taps(llm), FINAL), requests, seconds - spent, room)
    began = shown = time.monotonic()
    with progress.track("Answering prompts", round(seconds - spent), "seconds") as advance:
        for reply in replies:
            advance(whole := int(time.monotonic() - shown))
            shown += whole
            if reply:
                store.add(reply, spent + time.monotonic() - began)
                recordings.append(reply)
    return sorted(recordings, key=lambda each: str(each.index))


def _fitted(
    config: TrainedHeadConfig,
    examples: Examples,
    device: torch.device,
    store: Store,
    seconds: float,
) -> Network:
    torch.manual_seed(0)
    network, resumed = Network(config, examples), 0.0
    if unfinished := store.head():
        weights, resumed = unfinished
        network.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
        log.info("Resuming with %.0f%% of the training done.", 100 * resumed)
    network.to(device)
    saved, shown = time.monotonic(), 0
    title = f"Training on {config.trained_tokens:,} tokens"
    with progress.track(title, round(seconds), "seconds") as advance:
        for done in fit(network, examples, seconds, resumed):
            advance(round(seconds * done) - shown)
            shown = round(seconds * done)
            if time.monotonic() - saved >= _SAVE_SECONDS:
                store.keep_head({n: x.cpu().numpy() for n, x in network.state_dict().items()}, done)
                saved = time.monotonic()
    return network
