"""How the CPU kernels are compiled.

Numba's cache notices changes to a kernel's own file only. After editing a shared helper, delete the `__pycache__` here.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from sct_gpu.messages import log

F = TypeVar("F", bound=Callable[..., Any])


def _compiler(**options: Any) -> Callable[[F], F]:
    # NumPy's error model drops the test for division by zero, which would keep loops from being vectorized.
    # Kernels allocate nothing, so they do without reference counts, which would cost atomics for each row.
    return cast("Callable[[F], F]", numba.njit(error_model="numpy", _nrt=False, **options))  # type: ignore[call-overload]


kernel = _compiler(cache=True, nogil=True, fastmath=False)
"""Called from Python. Strict arithmetic, so that two kernels get the same bits from one formula."""

# Python never calls helpers, and leaving out their wrappers shortens the first compilation.
helper = _compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath=False)
inlined = _compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath=False, forceinline=True)


def frozen(array: Any) -> Any:
    """A read-only view. Numba compiles anew for read-only arrays, so users' buffers always go in as such."""
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


@functools.cache
def _announce() -> None:
    log.warning("sct_gpu is compiling its CPU kernels. This takes some seconds, once: they are cached on disk.")


class _Announcer(event.Listener):
    """Numba sends this event only when its cache has no entry."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("sct_gpu."):
            _announce()

    def on_end(self, _ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
