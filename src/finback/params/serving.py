"""The options of `finback serve`."""

from collections.abc import Sequence
from dataclasses import dataclass

from finback.params.rules import (
    NAMES,
    TEXT,
    Options,
    Rule,
    integer,
    option,
)

_WORD = Rule("one word", lambda x: isinstance(x, str) and x.isascii() and x.isidentifier())


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    """Where a server listens, and whom it answers."""

    served_model_name: Sequence[str] | None = option(
        NAMES, "The names that requests may give. Default: MODEL as typed."
    )
    host: str = option(TEXT, "The address to listen on; 0.0.0.0 is all.", "127.0.0.1")
    port: int | None = option(integer(0, 65535), "Default: 8000. 0 takes any free port.")
    server_port: int | None = option(integer(0, 65535), "The same; it wins over --port.")
    max_queue: int = option(integer(0), "The most sequences that wait, beyond which: 429.", 1024)
    api_key: Sequence[str] | None = option(
        NAMES, "A key that requests must bear. Default: $FINBACK_API_KEY or $VLLM_API_KEY."
    )
    allowed_hosts: Sequence[str] | None = option(
        NAMES, "Host names to answer to, beside loopback's. Default: any, unless on loopback."
    )
    allowed_origins: Sequence[str] | None = option(
        NAMES, "Origins whose pages may call the API, or *. Default: only the server's own."
    )
    metrics_prefix: str = option(_WORD, "With vllm, that engine's dashboards work.", "finback")
    timeout_keep_alive: int = option(integer(1), "Seconds to keep an idle connection.", 75)
    shutdown_timeout: int = option(integer(0), "Seconds for replies to end after SIGTERM.", 600)
