"""Outputs that are put together in host or device memory."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from sct_gpu.backends.arrays import array_module, sparse_module
from sct_gpu.backends.protocol import Array, Backend, Csr

Turn = AbstractContextManager[None]
"""Entered by one chunk at a time, in row order."""

MOST_INT32 = np.iinfo(np.int32).max


class DenseSink(Protocol):
    def rows(self, backend: Backend, rows: slice, turn: Turn) -> AbstractContextManager[Array]:
        """A back-end array to fill."""


class SparseSink(Protocol):
    def put(self, backend: Backend, rows: slice, part: Csr, turn: Turn) -> None: ...


class DenseInMemory:
    def __init__(self, shape: tuple[int, int], device: bool) -> None:
        self._array = array_module(device).empty(shape, np.float32)

    def rows(self, backend: Backend, rows: slice, turn: Turn) -> AbstractContextManager[Array]:  # noqa: ARG002
        return backend.writing_to(self._array[rows])

    def result(self) -> Array:
        return self._array


class SparseInMemory:
    """Reserves room for the most entries there can be. On the host, pages that stay untouched cost nothing."""

    def __init__(self, shape: tuple[int, int], capacity: int, device: bool, as_array: bool) -> None:
        xp = array_module(device)
        self._shape, self._device, self._as_array, self._filled = shape, device, as_array, 0
        self._values, self._genes = xp.empty(capacity, np.float32), xp.empty(capacity, np.int32)
        self._offsets = xp.zeros(shape[0] + 1, np.int64)

    def put(self, backend: Backend, rows: slice, part: Csr, turn: Turn) -> None:
        with turn:
            entries = slice(self._filled, self._filled + len(part.values))
            self._filled = entries.stop
        backend.copy_into(self._values[entries], part.values)
        backend.copy_into(self._genes[entries], part.genes)
        backend.copy_into(self._offsets[rows.start + 1 : rows.stop + 1], part.offsets[1:] + entries.start)

    def result(self) -> Any:
        if self._device:
            self._values, self._genes = self._values[: self._filled], self._genes[: self._filled]
        else:  # in place: SciPy would copy a view that is under half of its base
            self._values.resize(self._filled, refcheck=False)
            self._genes.resize(self._filled, refcheck=False)
        index = np.int32 if self._filled <= MOST_INT32 else np.int64
        parts = self._values, self._genes.astype(index, copy=False), self._offsets.astype(index, copy=False)
        sparse = sparse_module(self._device)
        matrix = (sparse.csr_array if self._as_array else sparse.csr_matrix)(parts, shape=self._shape)
        matrix.has_canonical_format = True
        return matrix
