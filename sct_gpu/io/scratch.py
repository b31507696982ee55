"""Vectors in temporary files, which have no name and so cannot be left behind."""

import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from sct_gpu.backends.protocol import Host


class ScratchVector:
    """Read and written rather than mapped, since mapped pages would count as the process's memory."""

    def __init__(self, dtype: Any, folder: Path | None) -> None:
        self.dtype, self.shape = np.dtype(dtype), (0,)
        self._folder, self._lock = folder or tempfile.gettempdir(), threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def append(self, array: Host) -> int:
        """Returns where the array starts."""
        data = np.ascontiguousarray(array, self.dtype)
        with self._lock:
            start = self.shape[0]
            try:
                self._file.seek(start * self.dtype.itemsize)
                self._file.write(data.data)
                self._file.flush()
            except OSError as error:
                raise OSError(error.errno, f"{error.strerror}, while unpacking the input in {self._folder}") from error
            self.shape = (start + len(data),)
        return start

    def __getitem__(self, entries: slice) -> Host:
        array = np.empty(entries.stop - entries.start, self.dtype)
        with self._lock:
            self._file.seek(entries.start * self.dtype.itemsize)
            self._file.readinto(array.data)
        return array
