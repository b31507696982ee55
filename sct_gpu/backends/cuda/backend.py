"""Devices, streams and memory."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

import cupy
import numpy as np

from sct_gpu.backends.cuda.launchers import CudaKernels
from sct_gpu.backends.cuda.staging import Staging
from sct_gpu.backends.protocol import Array, Host, Plan, T
from sct_gpu.backends.threads import run_together

MOST_LANES = 8
MOST_ENTRIES_FROM_HOST = 1 << 24
MOST_ENTRIES_ON_DEVICE = 1 << 28
LEAST_ENTRIES = 1 << 12
WORKING_BYTES_PER_ENTRY = 96  # sorting a chunk's rows takes the most


@functools.cache
def _lane_stream(device_id: int, lane: int) -> cupy.cuda.Stream:  # noqa: ARG001
    """Streams live on, because CuPy's pool reuses a block only on the stream that freed it."""
    return cupy.cuda.Stream(non_blocking=True)


@contextmanager
def _current(stream: cupy.cuda.Stream) -> Iterator[None]:
    """Leaving `with stream` would drop a stream that the caller chose with `use`."""
    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()


class CudaBackend(CudaKernels):
    """Host chunks go through *lanes*: threads that each have a stream and pinned slabs of their own.

    While one lane computes, others copy. Input on the device takes one lane, on the caller's stream.
    """

    name = "cuda"
    xp: ModuleType = cupy

    def __init__(self, n_threads: int, device_id: int | None) -> None:
        self.n_threads = n_threads
        self._device_id = cupy.cuda.runtime.getDevice() if device_id is None else device_id
        self._lane = threading.local()
        with cupy.cuda.Device(self._device_id):
            self._allocator, self._stream = cupy.cuda.get_allocator(), cupy.cuda.get_current_stream()

    @contextmanager
    def active(self) -> Iterator[None]:
        """CuPy keeps the device, the allocator and the stream per thread. These are the caller's."""
        with cupy.cuda.Device(self._device_id), cupy.cuda.using_allocator(self._allocator), _current(self._stream):
            yield

    def device_name(self) -> str:
        return cupy.cuda.runtime.getDeviceProperties(self._device_id)["name"].decode()

    def _free_range(self) -> tuple[int, int]:
        """A cautious and a generous figure for the memory that the current allocator can still give."""
        with self.active():
            pool, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
            if cupy.cuda.get_allocator() != pool.malloc:  # such as RMM, whose own pool looks used from here
                return max(free, total // 16), total
            free += pool.free_bytes()
            free = min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free
            return free, free

    def free_bytes(self) -> int:
        return self._free_range()[1]

    def plan(self, on_device: bool) -> Plan:
        half = self._free_range()[0] // 2
        lanes = 1 if on_device else min(self.n_threads, MOST_LANES)
        most = MOST_ENTRIES_ON_DEVICE if on_device else MOST_ENTRIES_FROM_HOST
        entries = max(LEAST_ENTRIES, min(most, half // (lanes * WORKING_BYTES_PER_ENTRY)))
        return Plan(entries, entries, lanes, spare_bytes=0 if on_device else half // 2)

    def run(self, work: Callable[[int], T], n_workers: int) -> list[T]:
        streams = [self._stream]
        if n_workers > 1:
            with self.active():
                self._stream.synchronize()
                streams = [_lane_stream(self._device_id, lane) for lane in range(n_workers)]

        def in_lane(lane: int) -> T:
            with self.active(), _current(streams[lane]):
                self._lane.staging = functools.cache(lambda: Staging(streams[lane]))
                try:
                    return work(lane)
                finally:
                    streams[lane].synchronize()
                    self._lane.staging = None

        return run_together(in_lane, n_workers)

    def _staging(self) -> Staging | None:
        staging = getattr(self._lane, "staging", None)
        return staging and staging()

    def upload(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray):
            return cupy.ascontiguousarray(array)
        staging, array = self._staging(), np.ascontiguousarray(array)
        return staging.upload(array) if staging else cupy.asarray(array)

    def download(self, array: Array) -> Host:
        host = np.empty(array.shape, array.dtype)
        self.copy_into(host, cupy.ascontiguousarray(array))
        return host

    def copy_into(self, target: Array, array: Array) -> None:
        if isinstance(target, cupy.ndarray):
            cupy.copyto(target, array)
        elif staging := self._staging():
            staging.download(array, target)
        else:
            array.get(out=target)

    @contextmanager
    def writing_to(self, target: Array) -> Iterator[Array]:
        if isinstance(target, cupy.ndarray):
            yield target
        else:
            buffer = cupy.empty(target.shape, target.dtype)
            yield buffer
            self.copy_into(target, buffer)

    def top_eigenpairs(self, symmetric: Array, k: int) -> tuple[Host, Host]:
        values, vectors = cupy.linalg.eigh(symmetric)
        return self.download(values[-k:]), self.download(vectors[:, -k:])
