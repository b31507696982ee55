"""How the CPU kernels are compiled.

Numba's cache notices changes to a kernel's own file only. After editing a shared helper, delete the `__pycache__` here.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler import Compiler

from sct_gpu.messages import log

F = TypeVar("F", bound=Callable[..., Any])


def _compiler(**options: Any) -> Callable[[F], F]:
    # NumPy's error model drops the test for division by zero, which would keep loops from being vectorized.
    # Kernels allocate nothing, so they do without reference counts, which would cost atomics for each row.
    return cast("Callable[[F], F]", numba.njit(error_model="numpy", _nrt=False, **options))  # type: ignore[call-overload]


@functools.cache
def _say_once(message: str) -> None:
    log.warning(message)


class _Announcing(Compiler):
    """Numba makes a compiler only when its cache has no entry. Unlike a listener, this sees only our kernels."""

    def define_pipelines(self) -> Any:
        _say_once("sct_gpu is compiling its CPU kernels. This takes some seconds, once: they are cached on disk.")
        return super().define_pipelines()


def kernel(function: F) -> F:
    """Called from Python. Strict arithmetic, so that two kernels get the same bits from one formula."""
    try:
        return _compiler(cache=True, pipeline_class=_Announcing, nogil=True, fastmath=False)(function)
    except RuntimeError:  # Numba found no folder to write to
        _say_once(
            "sct_gpu can write neither beside its code nor to your home folder, so each run compiles its CPU kernels, "
            "which takes some seconds. To keep them, set NUMBA_CACHE_DIR to a folder."
        )
        return _compiler(nogil=True, fastmath=False)(function)


# Python never calls helpers, and leaving out their wrappers shortens the first compilation.
helper = _compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath=False)
inlined = _compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath=False, forceinline=True)


def frozen(array: Any) -> Any:
    """A read-only view. Numba compiles anew for read-only arrays, so users' buffers always go in as such."""
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view
