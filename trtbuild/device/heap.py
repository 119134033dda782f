"""Running the builder on a heap at a fixed address. `runtime/addresses.py` says why, and when."""

import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, TypeVar

T = TypeVar("T")
_CEILING = 0x5000_0000_0000  # Under the program and its libraries.


def at_fixed_addresses(work: Callable[[], T]) -> T:
    """Linux maps memory from the top down, and glibc gives each thread its own heap."""
    libc, size = ctypes.CDLL(None), 1 << 46
    libc.mmap.restype = ctypes.c_ssize_t
    while size >= mmap.PAGESIZE:  # Reserve every gap above the ceiling, which takes no memory.
        length = ctypes.c_size_t(size)
        address = libc.mmap(None, length, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
        if address < _CEILING:
            size //= 2
            if address != -1:
                libc.munmap(ctypes.c_void_p(address), length)
    threading.stack_size(1 << 28)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
