"""Reading files without copying them."""

import ctypes
import mmap
import os

#: Below this size, reading is quicker.
WORTH_MAPPING = 1 << 20

_MAP_FIXED = 0x10
_mmap = ctypes.CDLL(None).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long


def private_view(descriptor: int) -> memoryview:
    """A whole file. A large one shares its memory with other readers, until a page of it is written to."""
    size = os.fstat(descriptor).st_size
    if size >= WORTH_MAPPING:
        # `mmap.mmap` of a file keeps a descriptor open, and thousands of results would use them up.
        # So map anonymous memory, and replace it with the file.
        region = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(region))
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _mmap(start, size, access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0) == start:
            return memoryview(region)
    view, done = memoryview(bytearray(size)), 0
    while done < size and (count := os.preadv(descriptor, [view[done:]], done)):
        done += count
    return view[:done]


def read_file(path: str) -> memoryview:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return private_view(descriptor)
    finally:
        os.close(descriptor)
