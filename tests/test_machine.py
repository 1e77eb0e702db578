import struct
from types import SimpleNamespace

import pytest

from finback import InputError, machine, windows

CPU = "sys/devices/system/cpu"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lays out /proc and /sys for 16 CPUs, each pair of them a core."""

    def lay_out(files, allowed=range(16)):
        pairs = {
            f"{CPU}/cpu{i}/topology/thread_siblings_list": f"{i & ~1}-{i | 1}" for i in range(16)
        }
        for name, text in (pairs | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n", encoding="utf-8")
        monkeypatch.setattr(machine, "allowed_cpus", lambda: set(allowed))
        return tmp_path

    return lay_out


V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "3:memory:/app\n2:cpu,cpuacct:/app"}
V1_PERIOD = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "765000 100000"}, 7),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "20000 100000"}, 1),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 250000}, 2),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}, 8),
        ({"sys/devices/cpu_core/cpus": "0-5,8-9"}, 4),
        ({f"{CPU}/cpu{i}/cpu_capacity": [1024, 870, 380, 380][i // 4] for i in range(16)}, 4),
    ],
)
def test_threads_follow_the_smallest_limit(system, files, threads):
    assert machine.default_threads(system(files)) == threads


def test_threads_follow_affinity(system):
    assert machine.default_threads(system({}, allowed=[0, 1, 2])) == 2


def test_slow_cores_are_used_when_no_others_are_allowed(system):
    assert machine.default_threads(system({"sys/devices/cpu_core/cpus": "0-7"}, range(10, 16))) == 3


@pytest.mark.parametrize(
    "files",
    [
        V2
        | {"sys/fs/cgroup/pod/memory.max": 5000}
        | {"sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000"},
        V1
        | {"sys/fs/cgroup/memory/app/memory.limit_in_bytes": 5000}
        | {"sys/fs/cgroup/memory/app/memory.stat": "total_cache 3000\ntotal_rss 1000"},
    ],
)
def test_memory_follows_the_container(system, files):
    assert machine.available_memory(system(files)) == 4000


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("FINBACK_ISA", "sve9")
    with pytest.raises(InputError, match=r"sve9.*portable"):
        machine.instruction_set()


@pytest.mark.parametrize(
    ("levels", "threads"),
    [({"Super": 5, "Performance": 10}, 15), ({"Performance": 8, "Efficiency": 2}, 8)],
)
def test_a_mac_uses_all_but_its_efficiency_cores(tmp_path, monkeypatch, levels, threads):
    known = {"hw.nperflevels": "2"}
    for level, (name, cores) in enumerate(levels.items()):
        known |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": str(cores)}
    monkeypatch.setattr(machine, "_sysctl", lambda name: known.get(name, ""))
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(range(18)))
    assert machine.default_threads(tmp_path) == threads


def test_a_mac_counts_the_memory_that_it_would_give_up(tmp_path, monkeypatch):
    memory = SimpleNamespace(total=16_000, available=3_000)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "_sysctl", {"kern.memorystatus_level": "70"}.get)
    assert machine.available_memory(tmp_path) == 11_200


@pytest.mark.parametrize(("classes", "cores"), [([1] * 6 + [0] * 8, 6), ([0] * 4, 4)])
def test_windows_uses_the_cores_of_its_fastest_class(classes, cores):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, each) for each in classes)
    assert windows.count_fastest(records) == cores


def test_numa_nodes_are_those_with_allowed_cpus(tmp_path, monkeypatch):
    for node, cpus in {0: "0-3", 1: "4-7", 2: "", 10: "8,9"}.items():
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n", encoding="utf-8")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: {2, 3, 9})
    assert machine.numa_nodes(tmp_path) == {0: {2, 3}, 10: {9}}
