"""A model's engine, with whichever drafter the options ask for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from finback.engine.drafting.base import Drafter
from finback.engine.drafting.model import ModelDrafter
from finback.engine.drafting.mtp import MtpDrafter
from finback.engine.drafting.ngram import NgramDrafter
from finback.engine.drafting.speculator import Speculator
from finback.engine.engine import Engine
from finback.engine.scheduler import Scheduler
from finback.errors import InputError
from finback.llm import choosing
from finback.llm.deployment import Deployment
from finback.llm.model import Model
from finback.params import LoadOptions, Method
from finback.runners.base import Runner, Runners

_DRAFT_CACHE_SHARE = 8  # the draft model takes one part in so many of the cache that it could


class Setup:
    """A model's deployment, with that of its drafter."""

    def __init__(self, model: Model, options: LoadOptions) -> None:
        check_method(model, options)
        self._draft = (
            _open_draft(model, options.draft_model, options) if options.draft_model else None
        )
        reserved = self._draft[1].held_memory if self._draft else 0
        self.deployment = choosing.deploy(model, options, reserved)
        self.method = method_for(options, self.deployment.runner)
        self._vocabulary = model.vocabulary
        self._most_drafts = replace(options, method=self.method).most_drafts

    def start(self) -> Engine:
        runners, assemble = self.open()
        return assemble(runners)

    def open(self) -> tuple[Runners, Callable[[Runners], Engine]]:
        """The runners by name, and what makes an engine of them. That can be pickled, for a process
        that drives these runners from afar."""
        draft, runners = None, dict[str, Runner]()
        drafter: Callable[[Runner], Drafter] | None = None
        if self._draft:  # first, since the other model takes the rest of a GPU
            model, deployment = self._draft
            draft = deployment.start(None)
            runners["drafter"] = draft.runner
            drafter = partial(
                ModelDrafter,
                pages=draft.scheduler.pages,
                vocabulary=min(model.vocabulary, self._vocabulary),
                context=deployment.context,
            )
        started = self.deployment.start(draft)
        runners["model"] = started.runner
        if started.mtp:
            started.scheduler.pages.recomputes_last = True
            runners["drafter"], drafter = started.mtp, MtpDrafter
        return runners, partial(_engine, started.scheduler, drafter, self._most_drafts)


def _engine(
    scheduler: Scheduler, drafter: Callable[[Runner], Drafter] | None, most: int, runners: Runners
) -> Engine:
    if not most:
        return Engine(runners["model"], scheduler)
    chosen = drafter(runners["drafter"]) if drafter else NgramDrafter()
    return Engine(runners["model"], scheduler, Speculator(chosen, most))


def check_method(model: Model, options: LoadOptions) -> None:
    """What can be refused before a runner is chosen, a draft model fetched or a rank started."""
    if (onnx := model.checkpoint.onnx) and onnx.obstacle:
        _refuse_on_onnxruntime(options)
    deepseek = model.config.deepseek
    if options.method == "mtp" and not (deepseek and deepseek.predicts_ahead):
        raise InputError(
            f"{model.checkpoint.name} has no MTP layer; of the R1 family, only the 671B model "
            "does. Use --method ngram, or --method draft with a smaller model."
        )
    if options.method == "draft" and options.tensor_parallel_size > 1:
        raise InputError("A draft model cannot be split by -tp. Use --method mtp or ngram.")
    if options.method == "draft" and not options.draft_model:
        raise InputError("--method draft needs a --draft-model, such as r1-1.5b for r1-7b.")


def method_for(options: LoadOptions, runner: str) -> Method:
    if runner == "onnxruntime":
        _refuse_on_onnxruntime(options)
    # On a GPU it would undo the overlap of steps; and random weights loop, which flatters it.
    usual: Method = "ngram" if runner == "native" and options.load_format != "dummy" else "none"
    return options.method or usual


def _refuse_on_onnxruntime(options: LoadOptions) -> None:
    if options.method not in (None, "none"):
        flag = "--draft-model" if options.draft_model else "--method"
        raise InputError(f"ONNX Runtime's runner cannot check drafts. Drop {flag}.")


def _open_draft(target: Model, name: str, options: LoadOptions) -> tuple[Model, Deployment]:
    shared = ["precision", "device", "threads", "load_format", "runner", "max_num_seqs"]
    shared += ["max_num_batched_tokens", "enable_prefix_caching", "enforce_eager"]
    own = LoadOptions(**{key: getattr(options, key) for key in shared})
    # It catches up on the drafts that stood, so a GPU must capture steps of that size for it too.
    own = replace(own, method="draft", num_speculative_tokens=options.most_drafts)
    model = Model(name, own)
    if not model.tokenizer.same_tokens(target.tokenizer):
        raise InputError(
            f"{model.checkpoint.name} has another tokenizer than {target.checkpoint.name}, so it "
            "cannot draft for it. Pick a smaller model of the same family."
        )
    alone = choosing.deploy(model, own)
    if alone.runner == "onnxruntime":
        raise InputError(f"{model.checkpoint.name} runs only in ONNX Runtime, so it cannot draft.")
    tokens = max(alone.page_count // _DRAFT_CACHE_SHARE, 2) * alone.page_size
    memory = tokens * alone.size.kv_per_token
    return model, choosing.deploy(
        model, replace(own, kv_cache_memory=memory, max_model_len=min(tokens, alone.context))
    )
