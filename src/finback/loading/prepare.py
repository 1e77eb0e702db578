"""From a name and options to a plan that fits. All is decided, or refused, before any long work."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from finback.errors import InputError
from finback.files.storage import format_size
from finback.formats.base import Checkpoint
from finback.graph.passes import kv_cache
from finback.hub.catalog import CATALOG
from finback.hub.dummy import dummy_checkpoint
from finback.hub.locate import open_checkpoint
from finback.hub.repo import HubId
from finback.loading.hardware import with_providers
from finback.loading.model import Model
from finback.loading.plan import draft_options, longest_context, needed_format, plan, plan_draft
from finback.options.loading import LoadOptions
from finback.runners.plan import Hardware, Plan

log = logging.getLogger(__name__)


def prepare(
    name: str | os.PathLike[str], options: LoadOptions, hardware: Hardware
) -> tuple[Model, Plan]:
    return prepare_checkpoint(open_for(name, options, hardware), options, hardware)


def open_for(name: str | os.PathLike[str], options: LoadOptions, hardware: Hardware) -> Checkpoint:
    """Opens a model in the format that its device needs."""
    format = needed_format(options, hardware)
    entry = CATALOG.get(name.lower()) if isinstance(name, str) else None
    if entry and not (format or options.revision or HubId(entry.repo).cached(None)):
        # A short name's shapes are known, so the Hub need not be asked about what cannot fit.
        shapes = replace(dummy_checkpoint(entry), name=entry.repo)
        plan(shapes, options, hardware).fitting()
    return open_checkpoint(name, options, format=format)


def prepare_checkpoint(
    checkpoint: Checkpoint, options: LoadOptions, hardware: Hardware
) -> tuple[Model, Plan]:
    model, hardware = Model(checkpoint, options), with_providers(hardware, checkpoint)
    chosen = fitted(model, partial(plan, options=options, hardware=hardware))
    if options.draft_model:  # only now, as it may have to be downloaded
        draft = _prepare_draft(options.draft_model, draft_options(options), hardware, model)
        chosen = _checked(plan(chosen.checkpoint, options, hardware, draft), model)
    return model, chosen


def fitted(model: Model, planner: Callable[[Checkpoint], Plan]) -> Plan:
    """Refuses before anything is downloaded, and again if the weights then say otherwise."""
    chosen, checkpoint = _checked(planner(model.checkpoint), model), model.checkpoint
    options = chosen.options
    if chosen.graph is None or options.ray_address:
        return chosen
    is_real = options.load_format != "dummy"
    by_tensor = checkpoint.encoding_of and not checkpoint.precision and is_real
    if not (by_tensor or (options.eight_bit_cache and kv_cache.depends_on_weights(chosen.graph))):
        return chosen
    weights = checkpoint.weights(chosen.whole_graph.shapes, model.config.mtp_modules)
    checkpoint = replace(checkpoint, opened=weights)
    if by_tensor:
        checkpoint = replace(checkpoint, encoding_of=lambda name: weights[name].encoding)
    return _checked(planner(checkpoint), model)


def announce(chosen: Plan) -> None:
    """Says where a plan falls short of what the user may expect."""
    options, size, provider = chosen.options, chosen.size, chosen.checkpoint.provider
    if chosen.context < (longest := longest_context(chosen.checkpoint, chosen.config, options)):
        log.info("Memory holds a context of %d of the model's %d tokens.", chosen.context, longest)
    config = chosen.config
    if longest <= config.default_context < config.context and not options.max_model_len:
        log.info(
            "The context is %d tokens. --max-model-len gives up to %d, with the model's rope for "
            "long texts, which also changes short replies a little.",
            *(chosen.context, config.context),
        )
    if chosen.experts_on_disk:
        log.warning(
            "The weights take %s, and %s of memory is available. Experts will be read from disk "
            "as they are needed, which is slow.",
            *map(format_size, (size.weights, chosen.memory)),
        )
    if chosen.checkpoint.format == "gguf":
        _announce_gguf(chosen)
    if chosen.gpu and not chosen.gpu.has_triton:
        log.warning("Triton is missing or has no support for %s, so it runs slowly.", chosen.device)
    if options.gpu_memory_utilization and not chosen.gpu:
        log.warning(
            "--gpu-memory-utilization has no effect on %s. --kv-cache-memory bounds the cache.",
            chosen.device if chosen.runner == "onnxruntime" else "a CPU",
        )
    if options.num_speculative_tokens and chosen.method == "none":
        log.warning("--num-speculative-tokens has no effect without a --method that drafts.")
    fell_back = chosen.runner == "native" and options.device == "auto" and not options.runner
    if provider and fell_back:
        log.info(
            "The folder is for %s, whose provider is not installed: it runs on the CPU.",
            provider,
        )


def _announce_gguf(chosen: Plan) -> None:
    size = format_size(chosen.size.weights)
    if chosen.recipe:
        log.info("Its %s weights are converted to %s.", chosen.checkpoint.label, chosen.precision)
    elif chosen.runner == "native" and chosen.size.mapped:
        log.info("It is mapped from a packed copy of %s, which the first start writes.", size)
    elif chosen.runner != "native" or any(
        param.encoding.precision.startswith(("IQ1", "IQ2", "IQ3"))
        for node in chosen.whole_graph.nodes
        for param in node.matrices
    ):
        log.info(
            "Its %s weights are widened, and take %s of memory.", chosen.checkpoint.label, size
        )


def _prepare_draft(name: str, options: LoadOptions, hardware: Hardware, target: Model) -> Plan:
    model = Model(open_checkpoint(name, options), options)
    if not model.tokenizer.same_tokens(target.tokenizer):
        raise InputError(
            f"{model.checkpoint.name} has another tokenizer than {target.checkpoint.name}, so it "
            "cannot draft for it. Pick a smaller model of the same family."
        )
    return fitted(model, partial(plan_draft, options=options, hardware=hardware))


def _checked(chosen: Plan, model: Model) -> Plan:
    return replace(chosen.fitting(), vocabulary=model.vocabulary)
