"""Workers on a Ray cluster. They are actors of this process, so Ray ends them when it ends."""

import logging
import os
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import psutil

from finback.cluster.host import Host, RankInfo, Worker, message, settle
from finback.errors import FinbackError

_PLACING_SECONDS = 60
_PROBE = message("__repr__")


class RayCluster:
    def __init__(self, address: str, *, gpu: bool) -> None:
        try:
            import ray
        except ImportError:
            raise FinbackError("--ray-address needs Ray: `pip install ray`.") from None
        self._ray, self._gpus, self._connected = ray, int(gpu), not ray.is_initialized()
        self._groups: dict[int, Any] = {}
        try:
            if self._connected:
                ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise FinbackError(f"No Ray cluster answers at {address}: {error}") from None

    def launch(self, replica: int, ranks: int) -> list[tuple[Worker, RankInfo]]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        ray, bundle = self._ray, {"CPU": 1.0, "GPU": float(self._gpus)}
        group = self._groups[replica] = ray.util.placement_group([bundle] * ranks, "PACK")
        if not group.wait(_PLACING_SECONDS):
            self.release(replica)
            raise FinbackError(
                f"The Ray cluster has no room for {ranks} ranks, each with a CPU"
                f"{' and a GPU' * self._gpus}. `ray status` shows what is free."
            )
        kind = ray.remote(_Actor)
        actors = [
            kind.options(
                num_cpus=1,
                num_gpus=self._gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote()
            for rank in range(ranks)
        ]
        try:
            addresses = ray.get([actor.address.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            self.release(replica)
            raise FinbackError(f"Finback must be installed on every node: {error}") from None
        rendezvous = f"tcp://{addresses[0][0]}"
        return [
            (_Remote(ray, actor), RankInfo(rank, rendezvous, interface, gpu))
            for rank, (actor, (_, interface, gpu)) in enumerate(zip(actors, addresses, strict=True))
        ]

    def release(self, replica: int) -> None:
        self._ray.util.remove_placement_group(self._groups.pop(replica))

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()


class _Actor(Host):
    def address(self) -> tuple[str, str | None, int]:
        """Returns a free address on this node, its network interface, and this actor's GPU."""
        import ray

        ip = ray.util.get_node_ip_address()
        with socket.create_server((ip, 0)) as probe:
            port = probe.getsockname()[1]
        interfaces = psutil.net_if_addrs().items()
        names = (name for name, entries in interfaces if any(e.address == ip for e in entries))
        return f"{ip}:{port}", next(names, None), visible_index(ray.get_gpu_ids())


def visible_index(assigned: Sequence[int | str]) -> int:
    """Returns the index of an actor's GPU among the visible ones. Ray usually hides the others, but
    can be told not to."""
    own = str(assigned[0]) if assigned else "0"
    for kind in ("HIP", "CUDA", "ROCR"):
        if own in (visible := os.environ.get(f"{kind}_VISIBLE_DEVICES", "").split(",")):
            return visible.index(own)
    return int(own)


class _Remote:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        self._lost: str | None = None
        self._probe: Future[Any] | None = None

    def call(self, message: bytes) -> Future[Any]:
        future: Future[Any] = Future()

        def done(answer: Future[Any]) -> None:
            if error := answer.exception():
                self._lost = f"was lost by Ray ({type(error).__name__})"
            else:
                settle(future, *answer.result())

        self._actor.run.remote(message).future().add_done_callback(done)
        return future

    def fault(self) -> str | None:
        if self._probe is None or self._probe.done():  # Ray tells of a death only in a reply
            self._probe = self.call(_PROBE)
        return self._lost

    def kill(self) -> None:
        self._ray.kill(self._actor)
