"""Starts and stops the server: listening, loading, and draining on a signal."""

import logging
import os
import signal
import socket
from collections.abc import Sequence
from types import FrameType

import uvicorn

from finback.api.presets import preset_for
from finback.errors import FinbackError, InputError
from finback.files.storage import format_size
from finback.generation.defaults import Defaults
from finback.loading.hardware import detect
from finback.options import LoadOptions, ServeOptions
from finback.server import threads
from finback.server.app import create_app
from finback.server.guards import LOCAL_NAMES, is_loopback
from finback.server.offers import open_model
from finback.server.service import Service

log = logging.getLogger(__name__)


def serve(
    models: Sequence[str], load: LoadOptions, options: ServeOptions, defaults: Defaults
) -> None:
    """Serves until a signal has come and the replies under way have ended."""
    keys = _keys(options)
    with _bind(options.host, _port(options)) as listener:  # before any long work
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        private = is_loopback(address)
        if not (private or keys):
            log.warning("Anyone who reaches %s can use it. --api-key sets a key.", url)
        if len(models) == 1:
            service = _one_model(models[0], load, options, defaults)
        else:
            service = Service.of_several(models, load, options, defaults)
            service.may_download = not models and (private or bool(keys))
        app = create_app(
            service,
            hosts=hosts_for(options, private=private, keys=keys),
            origins=[origin.rstrip("/") for origin in options.allowed_origins or ()],
            keys=keys,
        )
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=options.timeout_keep_alive,
            timeout_graceful_shutdown=options.shutdown_timeout,
        )
        listener.listen(config.backlog)
        log.info("Listening on %s", url)
        _Server(config, service, url).run_until_stopped(listener)


def hosts_for(options: ServeOptions, *, private: bool, keys: Sequence[str]) -> list[str] | None:
    """Returns the host names to accept in addition to loopback's, or None to accept all."""
    listed = [options.host, *(options.allowed_hosts or ())]
    if options.allowed_hosts and not private:
        return listed
    # A web page can reach a port that a container publishes on loopback, just as it can reach a
    # private server.
    return None if keys and not private else [*listed, socket.gethostname(), LOCAL_NAMES]


def _one_model(name: str, load: LoadOptions, options: ServeOptions, defaults: Defaults) -> Service:
    preset = preset_for(name)
    load = load.updated(**preset.load)
    model = open_model(preset.name, os.fspath(preset.model), load, detect(load))
    return Service.of_one(model, preset, load, options, defaults)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, url: str) -> None:
        super().__init__(config)
        self._service, self._url = service, url
        self._failure: Exception | None = None
        self._reported = False

    def run_until_stopped(self, listener: socket.socket) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        threads.start(self._load)
        self.run([listener])
        if self._failure:
            raise self._failure
        if threads.any_running():  # a load or download cannot be interrupted, and resumes safely
            os._exit(0)
        self._service.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts a graceful shutdown on the first signal, and exits on the second.

        The exit status is 0, unlike uvicorn's.
        """
        if self.should_exit:
            os._exit(0)
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if (failure := self._service.failure) and not self._reported:
            self._reported = True
            log.error("%s", failure, exc_info=failure.__cause__)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if busy := len(self.server_state.tasks):
            log.info("Waiting for %d requests to end. Another signal stops at once.", busy)
        await super().shutdown(sockets)

    def _load(self) -> None:
        try:
            self._service.load()
        except Exception as error:
            self._failure, self.should_exit = error, True
            return
        log.info("Serving %s on %s: %s.", *self._described())

    def _described(self) -> tuple[str, str, str]:
        service = self._service
        names = ", ".join(offer.names[0] for offer in service.offers.all) or "no model yet"
        if not service.has_one_model:
            budget = format_size(service.manager.budget)
            return names, self._url, f"loaded on demand, within {budget}"
        plan = service.manager.instances[0].model.plan
        how = f"{plan.precision}, {plan.device}, {plan.threads} threads"
        return names, self._url, f"{how}, a context of {plan.context}, drafting: {plan.method}"


def _keys(options: ServeOptions) -> Sequence[str]:
    inherited = os.environ.get("FINBACK_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = [key.strip() for key in options.api_key or ([inherited] if inherited else [])]
    if not all(keys):
        raise InputError("--api-key is empty. Give a key, or leave the flag out.")
    return keys


def _port(options: ServeOptions) -> int:
    given = [port for port in (options.server_port, options.port) if port is not None]
    if len(set(given)) > 1:
        log.info("--port %d has no effect: --server-port wins, and no other is needed.", given[1])
    return given[0] if given else 8000


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (socket.gaierror, UnicodeError):
        raise InputError(f"--host {host!r} is no address of this machine.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    # Naming the protocol makes asyncio set TCP_NODELAY, so streamed tokens are not bunched up.
    listener = socket.socket(family, kind, protocol)
    if os.name == "posix":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise FinbackError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Pick another --port or --host."
        ) from None
    return listener
