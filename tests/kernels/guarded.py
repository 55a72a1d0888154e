"""Runs the C interface on buffers that end at, or start at, a page that cannot be touched."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None)


def guarded_copy(array, at_end):
    """A copy of `array`. Reading or writing past one of its sides kills the process."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), "uint8")
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert _libc.mprotect(address, mmap.PAGESIZE, 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
