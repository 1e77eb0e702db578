"""Builds the C++ tests and runs them here, through SIMDe, under qemu and under sanitizers."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from finback import _core

ROOT = Path(__file__).parents[2]
ARM = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
ARM += ["-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_EXE_LINKER_FLAGS=-static"]

on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)


def need(*tools):
    for tool in tools:
        if not (shutil.which(tool) or Path(tool).exists()):
            pytest.skip(f"needs {tool}")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def build(name, *options):
    need("cmake")
    folder = ROOT / "build" / f"test-{name}"
    common = ["-DFINBACK_PYTHON=OFF", "-DFINBACK_KERNEL_TESTS=ON", "-DFINBACK_WERROR=ON"]
    run("cmake", "-S", ROOT, "-B", folder, *common, *options)
    run("cmake", "--build", folder, "--parallel", 2)
    return folder / "test_kernels"


def passed(*command):
    return re.findall(r"testing (\w+)", run(*command))


def test_this_cpu():
    assert passed(build("host")) == _core.instruction_sets()


def test_threads_share_the_work_evenly_and_change_nothing():
    assert "16 threads are" in run(build("host").with_name("test_threads"))


@pytest.mark.slow
@on_x86_linux
def test_avx512_and_avx_vnni_through_simde():
    need("/usr/include/simde")
    assert passed(build("simde", "-DFINBACK_EMULATE_X86=ON"))[:2] == ["avx512", "avxvnni"]


@pytest.mark.slow
@on_x86_linux
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("max", ["i8mm", "neon", "portable"]),
        ("cortex-a76", ["neon", "portable"]),
        ("cortex-a53", ["portable"]),
    ],
)
def test_arm_with_i8mm_with_dot_product_and_with_neither(cpu, expected):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    assert passed("qemu-aarch64", "-cpu", cpu, build("aarch64", *ARM)) == expected


@pytest.mark.slow
@on_x86_linux
def test_x86_without_avx():
    need("qemu-x86_64")
    assert passed("qemu-x86_64", "-cpu", "Nehalem", build("host")) == ["portable"]


@pytest.mark.slow
@on_x86_linux
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_no_stray_access_undefined_behaviour_or_race(sanitizers):
    flags = f"-DCMAKE_CXX_FLAGS=-fsanitize={sanitizers} -fno-sanitize-recover=all"
    unoptimised = "-DCMAKE_CXX_FLAGS_RELEASE=-O1"  # which builds in a fraction of the time
    tests = build(sanitizers.split(",")[0], flags, unoptimised, "-DFINBACK_WERROR=OFF")
    fixed_addresses = ["setarch", "-R"]  # older sanitizers fail under a newer kernel's random ones
    assert passed(*fixed_addresses, tests)
    assert "16 threads are" in run(*fixed_addresses, tests.with_name("test_threads"))


@on_x86_linux
def test_kernels_share_no_code_that_the_linker_could_mix_up():
    objects = list(build("host").parent.glob("CMakeFiles/*/native/kernels/*.o"))
    assert len(objects) == 4
    for file in objects:
        assert not re.findall(r" [TW] .*", run("nm", "--demangle", file))
