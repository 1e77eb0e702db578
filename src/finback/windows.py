"""Calls the Windows API, for CPU cores and virtual memory."""

import ctypes
import struct
import sys
import weakref
from typing import Any

_PROCESSOR_CORE = 0
_COMMIT, _RESERVE, _RELEASE, _READ_AND_WRITE = 0x1000, 0x2000, 0x8000, 4

_KERNEL: Any = None
if sys.platform == "win32":
    _KERNEL = ctypes.WinDLL("kernel32")
    _KERNEL.VirtualAlloc.restype = ctypes.c_void_p
    _KERNEL.VirtualAlloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_ulong] * 2]
    _KERNEL.VirtualFree.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_ulong]


def fast_cores() -> int:
    """Counts the physical cores of the fastest class on Windows, and returns 0 elsewhere."""
    if not _KERNEL:
        return 0
    ask, size = _KERNEL.GetLogicalProcessorInformationEx, ctypes.c_ulong(0)
    ask(_PROCESSOR_CORE, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return count_fastest(records.raw) if ask(_PROCESSOR_CORE, records, ctypes.byref(size)) else 0


def count_fastest(records: bytes) -> int:
    """Counts the cores of the highest efficiency class in Windows' processor records."""
    classes, start = [], 0
    while start < len(records):
        _, size, _, efficiency = struct.unpack_from("<IIBB", records, start)
        classes.append(efficiency)
        start += size
    return classes.count(max(classes, default=0))


def reserve(size: int) -> "ctypes.Array[ctypes.c_ubyte]":
    """Reserves address space, which `commit` must make usable. It is freed with the array."""
    if not (address := _KERNEL.VirtualAlloc(None, size, _RESERVE, _READ_AND_WRITE)):
        raise OSError("there is not enough address space")
    array = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(array, _KERNEL.VirtualFree, address, 0, _RELEASE).atexit = False
    return array


def commit(address: int, size: int) -> None:
    if not _KERNEL.VirtualAlloc(address, size, _COMMIT, _READ_AND_WRITE):
        raise OSError("memory and the paging file are full")
