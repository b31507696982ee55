"""The threads that both back ends work on."""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

A = TypeVar("A")
T = TypeVar("T")

MOST_PART_THREADS = 4  # part of their work holds the GIL
_this_thread = threading.local()


def count_threads(n_jobs: int | None) -> int:
    """At most the CPUs that this process may use. None and -1 mean all, -2 all but one."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is None:
        return allowed
    return min(n_jobs, allowed) if n_jobs > 0 else max(1, allowed + 1 + n_jobs)


@functools.cache
def _libraries() -> ThreadpoolController:
    """Cached, as finding them takes milliseconds. SciPy's BLAS is loaded first, or it would be missed."""
    import scipy.linalg  # noqa: F401

    return ThreadpoolController()


def blas_threads(n_threads: int) -> AbstractContextManager[object]:
    return _libraries().limit(limits=n_threads, user_api="blas")


def spare_threads(n_threads: int) -> int:
    """1 inside `map_parts`, which already has them all at work."""
    return 1 if getattr(_this_thread, "has_a_part", False) else n_threads


def map_parts(function: Callable[..., T], n_threads: int, first: Sequence[Any], *others: Iterable[Any]) -> list[T]:
    """As `map`, for NumPy work on samples or blocks of genes. Only the outermost call with several takes threads."""

    def in_thread(arguments: tuple[Any, ...]) -> T:
        _this_thread.has_a_part = True
        return function(*arguments)

    arguments = zip(first, *others, strict=True)
    if spare_threads(n_threads) == 1 or len(first) == 1:
        return list(itertools.starmap(function, arguments))
    return list(map_ordered(in_thread, arguments, min(n_threads, MOST_PART_THREADS)))


def map_ordered(function: Callable[[A], T], items: Iterable[A], n_threads: int) -> Iterator[T]:
    """Works ahead of the consumer by at most `n_threads` items, which bounds memory."""
    with ThreadPoolExecutor(n_threads, thread_name_prefix="sct_gpu") as pool:
        ahead: deque[Future[T]] = deque()
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > n_threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def run_together(work: Callable[[int], T], n_workers: int) -> list[T]:
    """Worker 0 is the calling thread, so that Ctrl-C arrives inside the work, which stops the others."""
    if n_workers == 1:
        return [work(0)]
    with ThreadPoolExecutor(n_workers - 1, thread_name_prefix="sct_gpu") as pool:
        others = [pool.submit(work, worker) for worker in range(1, n_workers)]
        return [work(0), *(other.result() for other in others)]
