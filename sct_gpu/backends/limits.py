"""The threads and memory that this process may use. A cluster or a container often allows less than the machine has."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import psutil
from threadpoolctl import ThreadpoolController

MAX_THREADS = 32  # each takes memory, and more would mostly wait for the GIL

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


@functools.cache
def _blas_libraries() -> ThreadpoolController:
    """Cached, as finding them takes milliseconds. SciPy's BLAS is loaded first, or it would be missed."""
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


class _BlasThreads:
    """BLAS has one setting for the whole process, and our calls may overlap. The last to end restores the user's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: list[int] = []
        self._users_setting: list[tuple[Any, int]] = []

    def _read_users_setting(self) -> list[tuple[Any, int]]:
        if not self._requests:
            self._users_setting = [(library, library.num_threads) for library in _blas_libraries().lib_controllers]
        return self._users_setting

    def _apply(self) -> None:
        for library, n_threads in self._users_setting:
            library.set_num_threads(min([n_threads, *self._requests[-1:]]))

    def allowed(self) -> int:
        """What threadpoolctl or the environment leaves the user's BLAS."""
        with self._lock:
            return min((n_threads for _, n_threads in self._read_users_setting()), default=MAX_THREADS)

    @contextmanager
    def at_most(self, n_threads: int) -> Iterator[None]:
        with self._lock:
            self._read_users_setting()
            self._requests.append(n_threads)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                del self._requests[len(self._requests) - 1 - self._requests[::-1].index(n_threads)]
                self._apply()


_blas = _BlasThreads()
blas_threads = _blas.at_most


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
    allowed = min(allowed, _blas.allowed())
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
