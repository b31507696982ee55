"""RawKernel on the CPU. Unlike CuPy, it checks each argument against the kernel's signature."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

from cupy._array import ndarray, unwrap

HEADER = Path(__file__).parents[1] / "cuda_on_cpu.h"
CACHE = Path(__file__).parent / "__pycache__"
GUARD_BYTES = 512
DTYPES = {
    "float": np.float32,
    "float2": np.float32,
    "double": np.float64,
    "int": np.int32,
    "i64": np.int64,
    "unsigned long long": np.uint64,
    "bool": np.bool_,
}
_one_at_a_time = threading.Lock()


def signatures(code):
    """Each kernel's parameter types."""
    found = re.findall(r'extern "C" __global__ void (\w+)\((.*?)\)', code, re.DOTALL)
    return {
        name: [" ".join(re.sub(r"\w+\s*$|__restrict__", "", one).split()) for one in parameters.split(",")]
        for name, parameters in found
    }


@functools.cache
def _library(code):
    text = HEADER.read_text() + code
    for name, types in signatures(code).items():
        call = ", ".join(f"*({kind}*)a[{i}]" for i, kind in enumerate(types))
        text += (
            f'\nextern "C" int launch_{name}(void** values, unsigned blocks, int threads, int reverse) {{'
            f"return emulator::launch([](void** a) {{ {name}({call}); }}, values, blocks, threads, reverse); }}"
        )
    path = CACHE / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        flags = "-std=c++17 -O2 -shared -fPIC -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none"
        flags = flags if os.uname().machine == "x86_64" else flags.rpartition(" ")[0]
        draft = path.with_suffix(f".{os.getpid()}")  # another process may be compiling the same
        subprocess.run(["c++", *flags.split(), "-x", "c++", "-", "-o", draft], input=text.encode(), check=True)
        draft.replace(path)
    return ctypes.CDLL(str(path))


def _guarded(array, kind):
    """A copy between two runs of poison, which spoils a stray read and shows a stray write."""
    assert isinstance(array, ndarray), f"{kind} needs a device array, not {type(array)}"
    assert array.dtype == DTYPES[kind.removeprefix("const ").rstrip("*")], f"{kind} got {array.dtype}"
    assert array.flags.c_contiguous, f"{kind} got a strided array"
    assert "float2" not in kind or array.values.ctypes.data % 8 == 0, "a float2 is misaligned"
    room = np.full(array.nbytes + 2 * GUARD_BYTES, 0xFF, np.uint8)
    room[GUARD_BYTES:-GUARD_BYTES] = unwrap(array).reshape(-1).view(np.uint8)
    return room


class RawKernel:
    def __init__(self, code, name, options=()):
        self._code, self._name, self._types = code, name, signatures(code)[name]

    def __call__(self, grid, block, arguments):
        (n_blocks,), (n_threads,) = grid, block
        assert 0 < n_blocks < 2**31
        assert n_threads in range(32, 1025, 32)
        assert type(arguments) is tuple
        slots, rooms = [], []
        for kind, value in zip(self._types, arguments, strict=True):
            if kind.endswith("*"):
                rooms.append((kind, value, room := _guarded(value, kind)))
                slots.append(np.array(room.ctypes.data + GUARD_BYTES if value.size else 0, np.uint64))
            else:
                assert isinstance(value, int | float | np.generic), f"{kind} got {type(value)}"
                slots.append(np.array(value))
                assert slots[-1].dtype == DTYPES[kind], f"{self._name}: {kind} got {type(value)}"
        pointers = (ctypes.c_void_p * len(slots))(*(slot.ctypes.data for slot in slots))
        reverse = int(os.environ.get("EMULATED_REVERSE", "0"))
        with _one_at_a_time:
            outcome = getattr(_library(self._code), f"launch_{self._name}")(pointers, n_blocks, n_threads, reverse)
        assert outcome == 0, f"{self._name}: the threads of a {('warp', 'block')[outcome - 1]} wait at different places"
        for kind, array, room in rooms:
            guards = np.concatenate([room[:GUARD_BYTES], room[-GUARD_BYTES:]])
            assert (guards == 0xFF).all(), f"{self._name} wrote out of bounds"
            if not kind.startswith("const"):
                array.values.reshape(-1).view(np.uint8)[:] = room[GUARD_BYTES:-GUARD_BYTES]
                array.memory.written()
