"""The options of `finback train-head`."""

from dataclasses import dataclass

from finback.options.base import Options, option


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    """How long a draft head is trained, and where its files go."""

    minutes: float = option("How long the command takes. More is better.", 30.0, gt=0, le=1e5)
    output: str | None = option(
        "The head's .safetensors file. Default: where the model finds it by itself.", short="-o"
    )
    work_dir: str | None = option(
        "A folder that keeps the model's replies, for resuming and for longer runs later. "
        "Default: a temporary one, or with --prompts only memory."
    )
