"""Matrices that are computed chunk by chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from sct_gpu.backends.protocol import Array, Backend, Csr
from sct_gpu.engine.chunks import Chunk


@dataclass(frozen=True)
class DenseOutput:
    prepare: Callable[[Backend], Callable[[Chunk, Array], None]]
    """Moves what is needed to the back end, and returns the function that fills a chunk's rows."""
    width: int  # of float32 columns


@dataclass(frozen=True)
class SparseOutput:
    prepare: Callable[[Backend], Callable[[Chunk], Csr]]
    most_added_per_row: int = 0
    """How many more entries a row can have than the input's."""


Output: TypeAlias = DenseOutput | SparseOutput
