"""Devices, streams, events and memory. Copies finish only when they are waited for, as on a GPU they may."""

import contextlib
import os
import threading
import types

TOTAL_BYTES = 8 << 30


class _PerThread(threading.local):
    def __init__(self):
        self.devices, self.entered, self.stream_of_device, self.allocator = [0], [], {}, None


_current = _PerThread()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def _count_devices():
    if count := int(os.environ.get("EMULATED_GPUS", "0")):
        return count
    raise CUDARuntimeError(35)


class Device:
    def __init__(self, device=None):
        self.id = _current.devices[-1] if device is None else device

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *_):
        _current.devices.pop()

    def synchronize(self):
        get_current_stream().synchronize()


class Stream:
    def __init__(self, non_blocking=False):
        self.device_id, self.queued, self.finished, self._copies = Device().id, 0, 0, []
        self.waits_for = {}  # per other stream, the last of its tickets that later work here comes after

    def wait_event(self, event):
        stream, ticket = event._mark
        self.waits_for[stream] = ticket

    def use(self):
        assert self.device_id == Device().id, "a stream is used on another device than its own"
        _current.stream_of_device[self.device_id] = self
        return self

    def __enter__(self):
        _current.entered.append(self.use())
        return self

    def __exit__(self, *_):
        """As in CuPy, this goes back to the last stream that was entered, whatever `use` has chosen since."""
        _current.entered.pop()
        outer = [stream for stream in _current.entered if stream.device_id == self.device_id]
        _current.stream_of_device[self.device_id] = outer[-1] if outer else None

    def enqueue(self, on_finish=None):
        self.queued += 1
        if on_finish:
            self._copies.append((self.queued, on_finish))
        return self.queued

    def finish(self, ticket):
        while self._copies and self._copies[0][0] <= ticket:
            self._copies.pop(0)[1]()
        self.finished = max(self.finished, ticket)

    def synchronize(self):
        self.finish(self.queued)


_default_streams = {}


def get_current_stream():
    return _current.stream_of_device.get(Device().id) or _default_streams.setdefault(Device().id, Stream())


class Event:
    def __init__(self, disable_timing=False):
        self._mark = None

    def record(self, stream):
        self._mark = stream, stream.queued

    def synchronize(self):
        if self._mark:
            self._mark[0].finish(self._mark[1])


class OutOfMemoryError(MemoryError):
    pass


class _Block:
    def __init__(self, pool, size):
        self._pool, self._size, self.ptr = pool, size, id(self)
        pool.change(size)

    def __del__(self):
        self._pool.change(-self._size)


class MemoryPool:
    def __init__(self):
        self._used, self._limit, self._lock = 0, 0, threading.RLock()

    def change(self, size):
        with self._lock:
            self._used += size

    def malloc(self, size):
        if self._used + size > (self._limit or TOTAL_BYTES):
            raise OutOfMemoryError(f"{size} bytes more than the {self._used} in use")
        return _Block(self, size)

    def used_bytes(self):
        return self._used

    def total_bytes(self):
        return self._used

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass

    def get_limit(self):
        return self._limit

    def set_limit(self, size):
        self._limit = size


_pool = MemoryPool()


def get_default_memory_pool():
    return _pool


def get_allocator():
    return _current.allocator or _pool.malloc


def alloc(size):
    return get_allocator()(size)


@contextlib.contextmanager
def using_allocator(allocator):
    before, _current.allocator = _current.allocator, allocator
    try:
        yield
    finally:
        _current.allocator = before


runtime = types.SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=_count_devices,
    driverGetVersion=lambda: 0,
    getDevice=lambda: Device().id,
    getDeviceProperties=lambda device: {"name": b"emulated GPU"},
    memoryTypeManaged=3,
    pointerGetAttributes=lambda pointer: types.SimpleNamespace(type=2),
    memGetInfo=lambda: (TOTAL_BYTES - _pool.used_bytes(), TOTAL_BYTES),
)
