"""The options of `finback serve`."""

from collections.abc import Sequence
from dataclasses import dataclass

from finback.options.base import Options, option


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    """The options of a server: its address, who may call it, and its limits."""

    served_model_name: Sequence[str] | None = option(
        "The names that requests may give. Default: MODEL as typed."
    )
    max_think_budget: int | None = option(
        "A limit on the tokens of thinking, which no request can raise.", ge=0
    )
    host: str = option("The address to listen on; 0.0.0.0 is all.", "127.0.0.1")
    port: int | None = option(
        "The port to listen on. Default: 8000. 0 takes any free port.", ge=0, le=65535
    )
    server_port: int | None = option("ATOM's name for --port, which it overrides.", ge=0, le=65535)
    keep_alive: float = option(
        "With several models, the seconds until an idle one is unloaded; -1 is never.",
        1800.0,
        le=1e9,
    )
    max_queue: int = option("The most sequences that may wait. More get HTTP 429.", 1024, ge=0)
    api_key: Sequence[str] | None = option(
        "A key that requests must bear. Default: $FINBACK_API_KEY or $VLLM_API_KEY."
    )
    allowed_hosts: Sequence[str] | None = option(
        "Host names to answer to, beside addresses and local names."
    )
    allowed_origins: Sequence[str] | None = option(
        "Origins whose pages may call the API, or *, beside localhost and desktop apps."
    )
    metrics_prefix: str = option(
        "The prefix of metrics' names. With vllm, that engine's dashboards work.",
        "finback",
        pattern="^[A-Za-z_][A-Za-z0-9_]*$",
    )
    timeout_keep_alive: int = option("Seconds to keep an idle connection.", 75, ge=1)
    shutdown_timeout: int = option("Seconds for replies to end after SIGTERM.", 600, ge=0)
