"""Arrays that end at a page which cannot be touched, so that a CPU kernel that overruns one crashes."""

import ctypes
import math
import mmap
import sys

import numpy as np

PAGE, NO_ACCESS = mmap.PAGESIZE, 0


def empty(shape, dtype=float):
    """Filled with NaN, or -1."""
    shape = np.atleast_1d(shape).tolist()
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.frombuffer(mmap.mmap(-1, (size // PAGE + 2) * PAGE), np.uint8)
    room[:] = 0xFF
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room[-PAGE:].ctypes.data), PAGE, NO_ACCESS) == 0
    return room[len(room) - PAGE - size : -PAGE].view(dtype).reshape(shape)


def copied(array):
    own = empty(array.shape, array.dtype)
    own[...] = array
    return own


class _Numpy:
    empty = staticmethod(empty)

    def zeros(self, shape, dtype=float):
        return copied(np.zeros(shape, dtype))

    def __getattr__(self, name):
        return getattr(np, name)


def fence_cpu_back_end(monkeypatch):
    """The arrays that it is given, and those that it allocates for kernels."""
    from sct_gpu.backends.cpu import CpuBackend

    monkeypatch.setattr(sys.modules["sct_gpu.backends.cpu"], "np", _Numpy())
    monkeypatch.setattr(CpuBackend, "xp", _Numpy())
    monkeypatch.setattr(CpuBackend, "upload", lambda _, array: copied(np.asarray(array)))
