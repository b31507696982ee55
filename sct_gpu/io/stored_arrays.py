"""Arrays in HDF5 files and Zarr stores."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from sct_gpu.backends.limits import count_threads
from sct_gpu.backends.protocol import Host
from sct_gpu.backends.threads import map_ordered
from sct_gpu.progress import progress_bar
from sct_gpu.settings import Settings

BLOCK_BYTES = 8 << 20
MOST_BYTES_AHEAD = 384 << 20
_GZIP, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE


class UnreadableError(ValueError):
    """A file is truncated, damaged or of another kind."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns whatever a library raises about a damaged file into one line that names it."""
    try:
        yield
    except (UnreadableError, MemoryError, Warning):
        raise
    except Exception as error:
        if type(error) is ValueError and name in str(error):
            raise
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UnreadableError(f"{name} cannot be read; it may be truncated or of another format ({reason}).") from error


class StoredArray:
    """Slices along the first axis, from any thread."""

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.shape, self.dtype, self._array = name, array.shape, array.dtype, array
        self._filters: list[int] | None = None
        if isinstance(array, h5py.Dataset):
            properties = array.id.get_create_plist()
            self._filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
            complete = not array.chunks or array.id.get_num_chunks() >= math.ceil(self.shape[0] / array.chunks[0])
            self._inflates = complete and len(self.shape) == 1 and self._filters in ([_GZIP], [_SHUFFLE, _GZIP])

    @property
    def is_plain(self) -> bool:
        """Whether a small slice is cheap to read."""
        return self._filters == []

    def __getitem__(self, rows: slice) -> Host:
        with reading(self.name):
            start, stop, _ = rows.indices(self.shape[0])
            if self._filters and self._inflates and stop > start:
                size = self._array.chunks[0]
                parts = [self._inflate(at) for at in range(start - start % size, stop, size)]
                return np.concatenate(parts)[start % size :][: stop - start]
            return np.asarray(self._array[start:stop])

    def _inflate(self, start: int) -> Host:
        """HDF5 would do this under its global lock, and so on one thread."""
        skipped_filters, packed = self._array.id.read_direct_chunk((start,))
        size = self._array.chunks[0]
        if skipped_filters:
            return self._array[start : start + size]
        n_bytes = size * self.dtype.itemsize
        planes = np.frombuffer(zlib.decompress(packed, bufsize=n_bytes), np.uint8).reshape(n_bytes)
        if self._filters == [_GZIP]:
            return planes.view(self.dtype)
        return np.stack(tuple(planes.reshape(-1, size)), axis=1).view(self.dtype).ravel()

    def blocks(self, label: str, settings: Settings, then: Any = np.asarray) -> Iterator[Any]:
        """All rows in order, cut along the stored chunks so that each is unpacked once, on many threads."""
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        stored = (self._array.chunks or (1,))[0]
        step = min(stored * max(1, BLOCK_BYTES // (stored * row_bytes)), MOST_BYTES_AHEAD // 2 // row_bytes + 1)
        n_threads = min(count_threads(settings.n_jobs), max(1, MOST_BYTES_AHEAD // (step * row_bytes) - 1))
        starts = range(0, self.shape[0], step)
        with progress_bar(label, self.shape[0] * row_bytes, settings.progress, "B") as advance:
            blocks = map_ordered(lambda start: then(self[start : start + step]), starts, n_threads)
            for start, block in zip(starts, blocks, strict=True):
                yield block
                advance(min(step, self.shape[0] - start) * row_bytes)
