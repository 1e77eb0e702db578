"""Replicas, and ranks that die or hang."""

import ipaddress
import json
import os
import signal
from array import array

import psutil
import pytest
from support import tiny
from support.server import serve, until

from finback.cluster.affinity import PrefixAffinity

ENDLESS = {"ignore_eos": True, "max_tokens": 30_000, "stream": True}
SHORT = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
ROOMY = ["-p", "fp32", "--max-model-len", 32_768, "--threads", 1]


def ranks(server):
    return sorted(psutil.Process(server.process.pid).children(), key=lambda rank: rank.pid)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events(server, prompt):
    """Starts a request that would go on for minutes, and gives its events as they are read."""
    connection = server.connect()
    connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"prompt": prompt}))
    lines = (line.decode() for line in connection.getresponse())
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def error_of(stream):
    return next(event["error"]["message"] for event in stream if "error" in event)


@pytest.fixture
def long_winded(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("qwen3-wide"), tmp_path / "model")
    tiny.edit_json(folder / "config.json", max_position_embeddings=32_768)
    return folder


def test_a_request_follows_its_prefix_unless_that_replica_is_much_busier():
    affinity, first, second = PrefixAffinity(), array("i", range(100)), array("i", range(1, 101))
    home = affinity.choose(first, {"a": 0, "b": 0})
    other = affinity.choose(second, {"a": 0, "b": 0})
    assert {home, other} == {"a", "b"}
    assert affinity.choose(first[:70] + second, {home: 12, other: 10}) == home
    assert affinity.choose(first, {home: 20, other: 10}) == other


def test_a_replica_that_is_killed_fails_its_own_requests_only_and_comes_back(long_winded):
    with serve(long_winded, *ROOMY, "-dp", 2, "--max-num-seqs", 2) as server:
        streams = [events(server, f"Request {number}") for number in range(4)]
        assert all("choices" in next(stream) for stream in streams)
        queued = events(server, "One that waits"), events(server, "And another")
        until(lambda: server.metric("num_requests_waiting") == 2)
        text = server.call("/metrics").text
        assert all(f'num_requests_running{{engine="{n}"' in text for n in (0, 1))

        ranks(server)[0].kill()
        dead = int(server.wait_for(r"Rank 0 of replica (\d) was killed by signal 9")[1])
        assert server.call("/health").status == 200
        failed = [stream for stream in streams if any("error" in next(stream) for _ in range(3000))]
        assert len(failed) == 2
        server.wait_for(f"Replica {dead} is back")
        assert server.call("/v1/completions", SHORT).status == 200
        # Neither was lost: they get their turns when the others leave.
        del streams, failed
        assert all("choices" in next(stream) for stream in queued)


@pytest.mark.parametrize(
    ("blow", "flags", "message"),
    [
        (signal.SIGKILL, [], "Rank 1 of replica 0 was killed by signal 9."),
        pytest.param(signal.SIGSTOP, [], "no heartbeat", marks=pytest.mark.slow),
        pytest.param(
            signal.SIGSTOP, ["--rank-timeout", 3], "over 3 s for a step", marks=pytest.mark.slow
        ),
    ],
)
def test_a_lost_rank_fails_its_requests_and_nothing_outlives_the_server(
    long_winded, blow, flags, message
):
    with serve(long_winded, *ROOMY, "-tp", 2, *flags) as server:
        first = ranks(server)
        sockets = [own.laddr.ip for rank in first for own in rank.net_connections("inet")]
        assert sockets and all(ipaddress.ip_address(ip).is_loopback for ip in sockets)
        next(stream := events(server, "Hello"))
        os.kill(first[1].pid, blow)
        assert message in error_of(stream)
        until(lambda: all(map(gone, first)))
        assert server.call("/health").status == 503

        server.wait_for("Replica 0 is back")
        assert server.call("/v1/completions", SHORT).status == 200
        next(stream := events(server, "Hello"))
        second = ranks(server)
        server.process.kill()
        until(lambda: all(map(gone, second)), 20)
    assert len(first) == len(second) == 2
