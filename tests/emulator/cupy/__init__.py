"""A strict stand-in for the part of CuPy that sct_gpu uses, so that its real launch code runs without a GPU.

It shows as many devices as EMULATED_GPUS says, and none by default.
"""

import types

import numpy as np

from cupy import cuda
from cupy._array import ndarray, on_device_only, unwrap, wrap
from cupy._kernel import RawKernel
from cupy.cuda import get_default_memory_pool

__all__ = ["RawKernel", "cuda", "get_default_memory_pool", "ndarray"]
__version__ = "14.1.0"
EMULATED = True

_FUNCTIONS = """arange ascontiguousarray clip concatenate copyto cumsum exp expm1 floor full log1p maximum minimum
nonzero ones rint sqrt square unique where zeros argsort take tensordot einsum"""
for _name in _FUNCTIONS.split():
    globals()[_name] = on_device_only(getattr(np, _name))


def empty(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF  # NaN, or -1
    return wrap(array)


def asarray(array, dtype=None):
    return (
        array.astype(dtype or array.dtype, copy=False) if isinstance(array, ndarray) else wrap(np.array(array, dtype))
    )


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def searchsorted(a, v, side="left"):
    if not isinstance(v, ndarray):
        raise NotImplementedError("Only int or ndarray are supported for v")
    return wrap(np.searchsorted(unwrap(a), unwrap(v), side))


def bincount(x, weights, minlength=None):
    """Only with weights: without, CuPy hands it to CUB, which needs much memory for many bins."""
    return wrap(np.bincount(unwrap(x), unwrap(weights), minlength or 0))


class _Generator:
    def __init__(self, seed):
        generator = np.random.default_rng(seed)
        self.integers = on_device_only(generator.integers)
        self.standard_exponential = on_device_only(generator.standard_exponential)


linalg = types.SimpleNamespace(eigh=on_device_only(np.linalg.eigh))
random = types.SimpleNamespace(default_rng=_Generator)
