"""Reports the register spills and llvm-mca's estimate for the kernels' hottest compiled loops.

This needs no CPU with the instruction set.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks.workspace import run

NATIVE = Path(__file__).parents[1] / "native"
AVX2 = "-mavx2 -mfma -mf16c"


class Target(NamedTuple):
    flags: str
    triple: str
    cpu: str
    lanes: int


TARGETS = {
    "avx2": Target(AVX2, "x86_64", "znver3", 8),
    "avx512": Target(
        f"{AVX2} -mavx512dq -mavx512bw -mavx512vl -mavx512vnni", "x86_64", "icelake-server", 16
    ),
    "neon": Target("-march=armv8.2-a+dotprod", "aarch64", "cortex-a55", 4),
}
DOT, FMA = r"vpmaddubsw|vpdpbusd|sdot", r"vfmadd|fmla"
PAIR = r"vpmaddwd|vpdpwssd|smull2"
SPILL = r"v?mov\w+\s+%[xyz]mm\d+, .*\(%r[sb]p\)|st[rp]\s+q\d+.*\[sp"
# A part of the function's mangled name, its multiply, and how many products that makes in a lane.
LOOPS = {
    "int4, one row": (r"stepped_matmul", DOT, 4),
    "int4, many rows": (r"stepped_matmul", DOT, 4),
    "int8, many rows": (r"integer_tiles.*FormatE3E", DOT, 4),
    "attention, int16": (r"PanelMatmulINS_4PairIs", PAIR, 2),
    "attention, fp16": (r"PanelMatmulINS_4Half", FMA, 1),
}


def blocks_of(assembly: str, name: str) -> list[list[str]]:
    """Returns the basic blocks of the functions that match `name`."""
    blocks: list[list[str]] = [[]]
    for function in re.split(r"\n(?=_Z\w+[\w.]*:)", assembly):
        if re.search(name, function.partition("\n")[0]):
            for line in function.splitlines():
                if re.match(r"\.L\w+:|\t(j\w+|b\.?\w{0,2}|[ct]bn?z|ret|call)\b", line):
                    blocks.append([])
                elif re.match(r"\t[a-z]", line):
                    blocks[-1].append(line)
    return blocks


def count(pattern: str, block: list[str]) -> int:
    return sum(bool(re.search(pattern, line)) for line in block)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang", action="store_true", help="in place of GCC")
    parser.add_argument("--mca", default="llvm-mca", help="the program")
    arguments = parser.parse_args()
    print("| | Loop | Multiplies | Instructions | Spills | Products a cycle |\n" + "|---" * 6 + "|")
    for isa, target in TARGETS.items():
        system = f"{target.triple}-linux-gnu"
        compiler = ["clang++", f"--target={system}"] if arguments.clang else [f"{system}-g++"]
        flags = f"-std=c++20 -O3 -ffp-contract=off -fno-math-errno {target.flags}".split()
        flags += [] if arguments.clang else ["-fno-schedule-insns"]
        names = [f"-DFINBACK_ISA={isa}", f'-DFINBACK_SIMD_HEADER="simd/{isa}.h"', f"-I{NATIVE}"]
        assembly = run(*compiler, *flags, *names, "-S", "-o", "-", NATIVE / "kernels/kernels.cpp")
        for title, (function, multiply, products) in LOOPS.items():
            blocks = blocks_of(assembly, function)
            if "one row" in title:
                blocks = [b for b in blocks if count(multiply, b) * products * target.lanes <= 1024]
            # Of blocks that multiply as much, the shortest is the loop and not its preparation.
            block = max(blocks, key=lambda b: (count(multiply, b), -len(b)))
            model = [f"-mtriple={target.triple}", f"-mcpu={target.cpu}", "-iterations=100"]
            report = run(arguments.mca, *model, stdin="\n".join(block))
            cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100
            figures = [count(multiply, block), len(block), count(SPILL, block)]
            figures.append(f"{figures[0] * products * target.lanes / cycles:.1f}")
            print(f"| {isa} on {target.cpu} | {title} | {' | '.join(map(str, figures))} |")


if __name__ == "__main__":
    main()
