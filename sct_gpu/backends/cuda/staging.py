"""Copies between ordinary host memory and the device."""

from collections import deque

import cupy
import cupyx
import numpy as np

from sct_gpu.backends.protocol import Array, Host

SLAB_BYTES = 8 << 20


class Staging:
    """Two pinned slabs of one thread: it fills or drains one while the other is on the bus.

    Synchronize the stream before dropping this, or CuPy's pool could hand out a slab that is in flight.
    """

    def __init__(self, stream: cupy.cuda.Stream) -> None:
        self._stream = stream
        self._slabs = deque(
            (cupyx.empty_pinned(SLAB_BYTES, np.uint8), cupy.cuda.Event(disable_timing=True)) for _ in range(2)
        )

    def _free_slab(self, like: Host) -> tuple[Host, cupy.cuda.Event]:
        self._slabs.rotate()
        slab, copied = self._slabs[0]
        copied.synchronize()
        return slab[: like.nbytes].view(like.dtype), copied

    def upload(self, host: Host) -> Array:
        device = cupy.empty(host.shape, host.dtype)
        for host_part, device_part in _slab_sized(host, device):
            slab, copied = self._free_slab(host_part)
            np.copyto(slab, host_part)
            device_part.set(slab, stream=self._stream)
            copied.record(self._stream)
        return device

    def download(self, device: Array, host: Host) -> None:
        in_flight: deque[tuple[Host, Host, cupy.cuda.Event]] = deque()

        def drain_one() -> None:
            host_part, slab, copied = in_flight.popleft()
            copied.synchronize()
            np.copyto(host_part, slab)

        for host_part, device_part in _slab_sized(host, device):
            slab, copied = self._free_slab(host_part)
            device_part.get(stream=self._stream, out=slab, blocking=False)
            copied.record(self._stream)
            in_flight.append((host_part, slab, copied))
            if len(in_flight) == len(self._slabs):
                drain_one()
        while in_flight:
            drain_one()


def _slab_sized(host: Host, device: Array) -> list[tuple[Host, Array]]:
    step = SLAB_BYTES // host.itemsize
    host, device = host.reshape(-1), device.reshape(-1)
    return [(host[at : at + step], device[at : at + step]) for at in range(0, host.size, step)]
