"""The threads and memory that this process may use. A cluster or a container often allows less than the machine has."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
from threadpoolctl import ThreadpoolController

MAX_THREADS = 32  # each takes memory, and more would mostly wait for the GIL

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_blas_lock = threading.RLock()
_replaced_settings: list[int] = []


@functools.cache
def _blas_libraries() -> ThreadpoolController:
    """Cached, as finding them takes milliseconds. SciPy's BLAS is loaded first, or it would be missed."""
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


def _current_blas_threads() -> int:
    return min((library.num_threads for library in _blas_libraries().lib_controllers), default=MAX_THREADS)


def users_blas_threads() -> int:
    """What threadpoolctl or the environment allows, whatever `blas_threads` has set for now."""
    return max([_current_blas_threads(), *_replaced_settings])


@contextmanager
def blas_threads(n_threads: int) -> Iterator[None]:
    """BLAS gets this many threads, or the user's limit if that is lower.

    The setting is the whole process's, so only one thread at a time changes it. Two could each restore the other's.
    """
    n_threads, current = min(n_threads, users_blas_threads()), _current_blas_threads()
    if n_threads == current or not _blas_lock.acquire(blocking=False):
        yield
        return
    _replaced_settings.append(current)
    try:
        with _blas_libraries().limit(limits=n_threads):
            yield
    finally:
        _replaced_settings.pop()
        _blas_lock.release()


def count_threads(n_jobs: int | None) -> int:
    """At most the CPUs that affinity and the cgroup's quota allow.

    None and -1 mean all of those within `OMP_NUM_THREADS` and threadpoolctl's limit, and -2 means one fewer.
    """
    from joblib import cpu_count

    allowed = min(cpu_count(), MAX_THREADS)
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, allowed)
    # OpenMP takes a list, with a number for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        allowed = min(allowed, int(outermost))
    allowed = min(allowed, users_blas_threads())
    return allowed if n_jobs is None else max(1, allowed + 1 + n_jobs)


class _MemoryFiles(NamedTuple):
    """Where a version of Linux's control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    cached: tuple[str, ...]  # rows of memory.stat: files' pages, which count as used but are given up on demand


_FILES_OF_CONTROLLER = {
    "": _MemoryFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _MemoryFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def _room_in_cgroups() -> Iterator[int]:
    """In this process's group and in each above it: Slurm, for one, puts the limit on the job, not on its step."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if (files := _FILES_OF_CONTROLLER.get(controller)) is None:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = CGROUP_ROOT / files.folder / group
            # A container sees only some of the groups, and one without a limit says "max".
            with suppress(OSError, ValueError):
                unused = int((folder / files.limit).read_text()) - int((folder / files.usage).read_text())
                rows = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield max(0, unused + sum(int(rows.get(name, 0)) for name in files.cached))


def free_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])
