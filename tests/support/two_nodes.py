"""MODEL SCRATCH APART: starts a Ray cluster of two nodes with one CPU each, serves the model across
both, and prints what it saw. If APART is True, the second node gets a network namespace."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from support.server import serve, until

model, scratch, apart = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
first, second = ("10.77.0.1", "10.77.0.2") if apart else ("127.0.0.1", "127.0.0.1")
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_memory_monitor_refresh_ms": "0"}
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
address = f"{first}:6389"


def ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def node(own, *flags, inside=()):
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    start += [f"--node-ip-address={own}", "--object-store-memory=100000000", *flags]
    process = subprocess.Popen([*inside, *start], stdout=sys.stderr)
    ending.callback(process.wait)
    ending.callback(process.terminate)


def actors():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "_Actor" in " ".join(process.cmdline()):
                yield process


with ExitStack() as ending:
    inside = []
    if apart:
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        ending.callback(holder.kill)
        network = Path(f"/proc/{holder.pid}/ns/net")
        until(lambda: network.readlink() != Path("/proc/self/ns/net").readlink())
        inside = ["nsenter", f"--net={network}"]
        ip(f"link add one type veth peer name two netns {holder.pid}")
        ip("link set lo up", f"addr add {first}/24 dev one", "link set one up")
        ip("link set lo up", f"addr add {second}/24 dev two", "link set two up", inside=inside)
    node(first, "--head", "--port=6389", "--include-dashboard=false", f"--temp-dir={scratch}")
    until(lambda: any(Path(scratch).glob("session_latest/sockets/raylet*")), 60)
    node(second, f"--address={address}", inside=inside)

    with serve(model, "-tp", 2, "-p", "fp32", "--threads", 1, "--ray-address", address) as server:
        body = {"prompt": "Hello", "temperature": 0, "max_tokens": 8}
        text = server.call("/v1/completions", body).json["choices"][0]["text"]
        ranks = list(actors())
        nodes = {rank.ppid() for rank in ranks}
        networks = {Path(f"/proc/{rank.pid}/ns/net").readlink() for rank in ranks}
    until(lambda: not any(actors()), 60)  # the server was killed, and none outlives it
    print(json.dumps({"text": text, "nodes": len(nodes), "networks": len(networks)}))
