"""The memory and bandwidth of the machines that `finback plan` knows, from their data sheets."""

from typing import NamedTuple

from finback.errors import InputError


class Sheet(NamedTuple):
    name: str
    gigabytes: float  # of memory, in 2**30 bytes; where it is sold in several sizes, the largest
    bandwidth: float  # in 10**9 bytes a second
    has_gpu: bool = True  # a GPU that Finback can use
    has_cpu: bool = False  # a CPU that shares the same memory


def _apple(chip: str, gigabytes: int, bandwidth: int) -> Sheet:
    return Sheet(f"Apple {chip}", gigabytes, bandwidth, has_gpu=False, has_cpu=True)


SHEETS = {
    "mi300x": Sheet("MI300X", 192, 5300),
    "mi355x": Sheet("MI355X", 288, 8000),
    "a100": Sheet("A100", 80, 2039),
    "h100": Sheet("H100", 80, 3350),
    "h200": Sheet("H200", 141, 4800),
    "l40s": Sheet("L40S", 48, 864),
    "rtx3060": Sheet("RTX 3060", 12, 360),
    "rtx3090": Sheet("RTX 3090", 24, 936),
    "rtx4060": Sheet("RTX 4060", 8, 272),
    "rtx4060ti": Sheet("RTX 4060 Ti", 16, 288),
    "rtx4070": Sheet("RTX 4070", 12, 504),
    "rtx4080": Sheet("RTX 4080", 16, 717),
    "rtx4090": Sheet("RTX 4090", 24, 1008),
    "rtx5060ti": Sheet("RTX 5060 Ti", 16, 448),
    "rtx5070": Sheet("RTX 5070", 12, 672),
    "rtx5070ti": Sheet("RTX 5070 Ti", 16, 896),
    "rtx5080": Sheet("RTX 5080", 16, 960),
    "rtx5090": Sheet("RTX 5090", 32, 1792),
    "rx7900xtx": Sheet("RX 7900 XTX", 24, 960),
    "rx9070xt": Sheet("RX 9070 XT", 16, 640),
    "ryzenaimax395": Sheet("Ryzen AI Max+ 395", 128, 256, has_cpu=True),
    "m1": _apple("M1", 16, 68),
    "m1pro": _apple("M1 Pro", 32, 200),
    "m1max": _apple("M1 Max", 64, 400),
    "m1ultra": _apple("M1 Ultra", 128, 800),
    "m2": _apple("M2", 24, 100),
    "m2pro": _apple("M2 Pro", 32, 200),
    "m2max": _apple("M2 Max", 96, 400),
    "m2ultra": _apple("M2 Ultra", 192, 800),
    "m3": _apple("M3", 24, 100),
    "m3pro": _apple("M3 Pro", 36, 150),
    "m3max": _apple("M3 Max", 128, 400),
    "m3ultra": _apple("M3 Ultra", 512, 819),
    "m4": _apple("M4", 32, 120),
    "m4pro": _apple("M4 Pro", 64, 273),
    "m4max": _apple("M4 Max", 128, 546),
    "m5": _apple("M5", 32, 153),
    "gpu": Sheet("a GPU", 0, 0),
    "cpu": Sheet("a CPU", 0, 0, has_gpu=False, has_cpu=True),
}
_MAKERS = ("nvidia", "geforce", "amd", "radeon", "instinct", "apple")


def sheet_for(name: str | None, gigabytes: float | None, bandwidth: float | None) -> Sheet | None:
    """Returns the data sheet of the named hardware, or None if no hardware is named.

    `gigabytes` and `bandwidth` override the sheet's figures.
    """
    if name is None:
        if gigabytes is None and bandwidth is None:
            return None
        raise InputError("Say what has that memory or bandwidth: --hardware gpu, cpu, or its name.")
    key = "".join(filter(str.isalnum, name.lower()))
    for maker in _MAKERS:
        key = key.removeprefix(maker)
    key = {"strixhalo": "ryzenaimax395"}.get(key, key)
    if not (sheet := SHEETS.get(key) or SHEETS.get(f"rtx{key}")):
        raise InputError(f"--hardware is one of {', '.join(SHEETS)}, not {name!r}.")
    if gigabytes is not None:
        sheet = sheet._replace(gigabytes=gigabytes)
    if bandwidth is not None:
        sheet = sheet._replace(bandwidth=bandwidth)
    if not (0 < sheet.gigabytes < 1e6 and 0 < sheet.bandwidth < 1e6):
        raise InputError(
            f"Describe {sheet.name} by --memory in GB and --bandwidth in GB/s, each above 0 and "
            "below a million."
        )
    return sheet
