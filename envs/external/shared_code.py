"""Lets the loaded copies of one library share their code in memory.

nle loads a private copy of the game for each env. To the CPU's caches those are different programs, so a batch
fetches the game's code from memory again at every step of every env. Mapping each copy's read-only segments from the
original file, byte for byte the same, makes them one program again.
"""

import ctypes
import mmap
import os
import struct
import sys
from functools import cache
from pathlib import Path

_LITTLE_ENDIAN_ELF64 = b"\x7fELF\x02\x01"
_LOAD, _EXECUTABLE, _WRITABLE = 1, 1, 2
_MAP_FIXED, _LINK_MAP = 0x10, 2


def can_share_code(loaded_copy: str, original: str) -> bool:
    """Whether this is Linux and the two files hold the same bytes."""
    if sys.platform != "linux" or not hasattr(_libc(), "dlinfo"):
        return False
    # Against the file that we hold open, as an upgrade may since have replaced the one at that path.
    return Path(loaded_copy).read_bytes() == Path(f"/proc/self/fd/{_read_only_segments(original)[0]}").read_bytes()


def share_code(loaded_copy: str, original: str) -> None:
    """Map the loaded copy's read-only segments from `original`. Call only where `can_share_code` allows it."""
    libc = _libc()
    handle = libc.dlopen(os.fsencode(loaded_copy), os.RTLD_LAZY | os.RTLD_NOLOAD)
    if not handle:
        return
    try:
        base = ctypes.POINTER(ctypes.c_size_t)()  # a link map begins with the library's address
        if libc.dlinfo(handle, _LINK_MAP, ctypes.byref(base)) == 0:
            file, segments = _read_only_segments(original)
            for address, size, protection, offset in segments:
                libc.mmap(base[0] + address, size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, file, offset)
    finally:
        libc.dlclose(handle)


@cache
def _read_only_segments(path: str) -> tuple[int, list[tuple[int, int, int, int]]]:
    """An open descriptor, and the address, size, protection and file offset of each segment's whole pages."""
    file, content, segments = os.open(path, os.O_RDONLY), Path(path).read_bytes(), []
    table, entry_size, count = struct.unpack_from("<Q14xHH", content, 32)
    for entry in range(count if content.startswith(_LITTLE_ENDIAN_ELF64) else 0):
        kind, flags, offset, address, _, size = struct.unpack_from("<IIQQQQ", content, table + entry * entry_size)
        skipped = -address % mmap.PAGESIZE
        size = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        if kind == _LOAD and not flags & _WRITABLE and size > 0:
            protection = mmap.PROT_READ | (mmap.PROT_EXEC if flags & _EXECUTABLE else 0)
            segments.append((address + skipped, size, protection, offset + skipped))
    return file, segments


@cache
def _libc() -> ctypes.CDLL:
    libc, pointer, number = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_int
    if hasattr(libc, "dlinfo"):
        libc.dlopen.restype, libc.dlopen.argtypes = pointer, [ctypes.c_char_p, number]
        libc.dlinfo.argtypes, libc.dlclose.argtypes = [pointer, number, pointer], [pointer]
        libc.mmap.restype = pointer
        libc.mmap.argtypes = [pointer, ctypes.c_size_t, number, number, number, ctypes.c_long]
    return libc
