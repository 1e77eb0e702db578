"""The code that runs in a rank's process, on this machine or on Ray."""

import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from finback.engine.engine import Assemble
from finback.errors import FinbackError
from finback.runners.base import Batch, Runners, SamplerInput, SamplerOutput
from finback.runners.extent import Extent


class RankInfo(NamedTuple):
    rank: int
    rendezvous: str  # for torch.distributed
    interface: str | None  # the network interface for its sockets
    gpu: int  # its index among the GPUs that the process can see


class RunnerInfo(NamedTuple):
    page_size: int
    page_count: int
    max_rows: int
    overlaps: bool


class Worker(Protocol):
    """A handle on a `Host`, whose calls run in the order in which they are made."""

    def call(self, message: bytes) -> Future[Any]: ...

    def fault(self) -> str | None:
        """Returns what is wrong with the worker's process, if anything, without waiting for it."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    """Starts workers, on this machine or on Ray."""

    def launch(self, replica: int, ranks: int) -> list[tuple[Worker, RankInfo]]: ...

    def release(self, replica: int) -> None:
        """Frees a replica's resources, after its workers have been killed."""

    def close(self) -> None: ...


def message(method: str, *arguments: Any) -> bytes:
    """Pickles a call of a `Host`'s method, once for all the ranks that get it."""
    return pickle.dumps((method, arguments))


class Host:
    def __init__(self) -> None:
        self._runners: Runners = {}
        self._handles: defaultdict[str, deque[Any]] = defaultdict(deque)

    def run(self, message: bytes) -> tuple[Any, FinbackError | None]:
        """Runs a pickled call, and returns its result or an error that is sure to be picklable."""
        try:
            method, arguments = pickle.loads(message)
            return getattr(self, method)(*arguments), None
        except FinbackError as error:
            return None, error
        except Exception as error:
            return None, FinbackError(repr(error))

    def open(
        self, load: Callable[[RankInfo], tuple[Runners, Assemble]], place: RankInfo
    ) -> tuple[dict[str, RunnerInfo], Assemble]:
        self._runners, assemble = load(place)
        info = {
            name: RunnerInfo(runner.page_size, runner.page_count, runner.max_rows, runner.overlaps)
            for name, runner in self._runners.items()
        }
        return info, assemble

    def submit(self, name: str, batch: Batch, *peers: Extent) -> None:
        self._runners[name].submit(batch, *peers)

    def sample(self, name: str, inputs: Sequence[SamplerInput]) -> None:
        """Starts sampling on the runner called `name`.

        Every rank samples the same tokens, so that each has the next step's input on its device.
        """
        self._handles[name].append(self._runners[name].sample(inputs))

    def collect(self, name: str, wanted: bool) -> list[SamplerOutput]:
        outputs = self._runners[name].collect(self._handles[name].popleft())
        return outputs if wanted else []

    def assist(self, name: str, peers: Extent) -> None:
        """Computes this rank's experts for the other ranks when it has no batch of its own."""
        self._runners[name].assist(peers)  # type: ignore[attr-defined]


def settle(future: Future[Any], result: Any, error: FinbackError | None) -> None:
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
