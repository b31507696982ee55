"""Runs passes over a source, on the threads or CUDA streams of a back end."""

import copy
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from sct_gpu.backends import select_backend
from sct_gpu.backends.protocol import Backend, Host
from sct_gpu.engine.chunks import Chunk, load_chunk
from sct_gpu.engine.outputs import DenseOutput, Output
from sct_gpu.io.sinks import DenseInMemory, DenseSink, SparseInMemory, SparseSink, Turn
from sct_gpu.io.sources import Rows, Source, running_total
from sct_gpu.messages import stage
from sct_gpu.progress import progress_bar
from sct_gpu.settings import Settings

S = TypeVar("S")
Task = Callable[[Backend, Iterable[Chunk]], S]
"""Folds consecutive chunks into sums on the host. Results are joined with `+`, in row order."""

ROW_COST = 16
CHUNKS_PER_WORKER = 8  # with fewer, the fresh memory for their scratch arrays shows in the time
SUMS_BYTES = 192 << 20


class Stream(Protocol):
    """Counts that passes can run over."""

    name: str
    shape: tuple[int, int]
    backend: Backend

    @property
    def is_resident(self) -> bool:
        """Whether a pass finds all chunks on the back end."""

    def sum(self, label: str, task: Task[S], sums_bytes: int = 0) -> S:
        """`sums_bytes` is the size of a task's sums, which limits how many tasks run at once."""

    def only(self, rows: Host) -> Self:
        """The rows at these rising positions, numbered anew."""

    def collect(self, label: str, outputs: Sequence[Output]) -> list[Any]:
        """The outputs as matrices that live where the input lives."""

    def require_room(self, dense_row_bytes: int, n_sparse: int) -> None:
        """Refuse outputs that `collect` could not hold."""


class _Turns:
    """Lets chunks that are computed side by side into a sink one after the other."""

    def __init__(self, n_chunks: int) -> None:
        self._done = [threading.Event() for _ in range(n_chunks)]

    @contextmanager
    def take(self, index: int) -> Iterator[None]:
        if index:
            self._done[index - 1].wait()
        try:
            yield
        finally:
            self._done[index].set()

    def abandon(self) -> None:
        """After a failure, which discards the output, no chunk may be left waiting."""
        for done in self._done:
            done.set()


class LocalStream:
    """Chunks that only view the source are kept between passes, and others as far as memory is spare."""

    def __init__(
        self, source: Source, settings: Settings, width: int = 0, first_cell: int = 0, first_row: int = 0
    ) -> None:
        """`width` is that of the widest dense output. The last two place a part of a larger matrix."""
        self.name, self.shape, self._source, self._settings = source.name, source.shape, source, settings
        self.backend = select_backend(settings.backend, settings.n_jobs, source.device_id)
        self._on_device = source.device_id is not None
        self._plan = self.backend.plan(self._on_device)
        self._first_cell, self._first_row = first_cell, first_row
        self.n_entries = int(source.offsets[-1]) if source.is_sparse else None
        self._cut_into([slice(*pair) for pair in itertools.pairwise(self._boundaries(width))])

    def _boundaries(self, width: int) -> list[int]:
        n_rows = self.shape[0]
        if self._settings.chunk_size:
            return [*range(0, n_rows, self._settings.chunk_size), n_rows]
        cost = self._source.offsets + np.arange(n_rows + 1) * (ROW_COST + width // 4)
        wanted = int(cost[-1]) // (CHUNKS_PER_WORKER * self._plan.workers)
        n_chunks = int(cost[-1]) // min(max(wanted, self._plan.least_entries), self._plan.entries) + 1
        if n_chunks > 1:  # an equal share for each worker
            n_chunks += -n_chunks % min(self._plan.workers, 4 * n_chunks)
        return np.unique(np.searchsorted(cost, np.arange(n_chunks + 1) * int(cost[-1]) // n_chunks)).tolist()

    def _cut_into(self, pieces: list[Rows]) -> None:
        sizes = [piece.stop - piece.start if isinstance(piece, slice) else len(piece) for piece in pieces]
        self._pieces, self._starts = pieces, running_total(np.array(sizes, np.int64)).tolist()
        self.shape = self._starts[-1], self.shape[1]
        self._kept: dict[int, Chunk] = {}
        self._spare_bytes, self._lock = self._plan.spare_bytes, threading.Lock()

    @property
    def is_resident(self) -> bool:
        return len(self._kept) == len(self._pieces)

    def only(self, rows: Host) -> Self:
        if len(rows) == self.shape[0]:
            return self
        pieces: list[Rows] = []
        for piece, start, some in zip(
            self._pieces, self._starts, np.split(rows, np.searchsorted(rows, self._starts[1:-1])), strict=False
        ):
            if len(some):
                pieces.append(some - start + piece.start if isinstance(piece, slice) else piece[some - start])
        subset = copy.copy(self)
        subset._cut_into(pieces)
        return subset

    def _chunk(self, index: int) -> Chunk:
        if index in self._kept:
            return self._kept[index]
        rows = slice(self._starts[index], self._starts[index + 1])
        rows = slice(rows.start + self._first_row, rows.stop + self._first_row)
        chunk = load_chunk(self._source, self._pieces[index], rows, self._first_cell, self.backend, self._settings)
        with self._lock:
            if chunk.own_bytes <= self._spare_bytes:
                self._spare_bytes -= chunk.own_bytes
                self._kept[index] = chunk
        return chunk

    def _run(self, label: str, n_workers: int, work: Callable[[int, Callable[..., Iterator[int]]], S]) -> list[S]:
        """`work` gets a wrapper for its chunk indices, which shows progress and ends once any worker fails."""
        failed = threading.Event()
        with stage(label), progress_bar(label, self.shape[0], self._settings.progress) as advance:

            def watched(indices: Iterable[int]) -> Iterator[int]:
                remaining = iter(indices)
                while not failed.is_set() and (index := next(remaining, None)) is not None:
                    yield index
                    advance(self._starts[index + 1] - self._starts[index])

            def guarded(worker: int) -> S:
                try:
                    return work(worker, watched)
                except BaseException:
                    failed.set()
                    raise

            return self.backend.run(guarded, n_workers)

    def sum(self, label: str, task: Task[S], sums_bytes: int = 0) -> S:
        n = len(self._pieces)
        workers = max(1, min(self._plan.workers, n, 2 + SUMS_BYTES // max(sums_bytes, 1)))

        def fold(worker: int, watched: Callable[..., Iterator[int]]) -> S:
            share = range(n * worker // workers, n * (worker + 1) // workers)
            return task(self.backend, map(self._chunk, watched(share)))

        return functools.reduce(operator.add, self._run(label, workers, fold))

    def write(self, label: str, outputs: Sequence[Output], sinks: Sequence[DenseSink | SparseSink]) -> None:
        """Compute all outputs in one pass. Each goes to a sink of its kind."""
        n = len(self._pieces)
        with self.backend.active():
            steps = [output.prepare(self.backend) for output in outputs]
        all_turns, queue = [_Turns(n) for _ in outputs], iter(range(n))

        def emit(output: Output, step: Any, sink: Any, chunk: Chunk, turn: Turn) -> None:
            rows = slice(chunk.rows.start - self._first_row, chunk.rows.stop - self._first_row)
            if isinstance(output, DenseOutput):
                with sink.rows(self.backend, rows, turn) as out:
                    step(chunk, out)
            else:
                sink.put(self.backend, rows, step(chunk), turn)

        def drain(_worker: int, watched: Callable[..., Iterator[int]]) -> None:
            try:
                for index in watched(queue):
                    chunk = self._chunk(index)
                    for output, step, sink, turns in zip(outputs, steps, sinks, all_turns, strict=True):
                        emit(output, step, sink, chunk, turns.take(index))
            except BaseException:
                for turns in all_turns:
                    turns.abandon()
                raise

        self._run(label, max(1, min(self._plan.workers, n)), drain)

    def collect(self, label: str, outputs: Sequence[Output]) -> list[Any]:
        self.require_room(
            sum(4 * o.width for o in outputs if isinstance(o, DenseOutput)),
            sum(not isinstance(o, DenseOutput) for o in outputs),
        )
        with self.backend.active():
            sinks = [self._memory_sink(output) for output in outputs]
            self.write(label, outputs, sinks)
            return [sink.result() for sink in sinks]

    def _memory_sink(self, output: Output) -> DenseInMemory | SparseInMemory:
        n_rows, n_genes = self.shape
        if isinstance(output, DenseOutput):
            return DenseInMemory((n_rows, output.width), self._on_device)
        if self.n_entries is None:
            self.n_entries = self.sum("counting", lambda _, chunks: sum(len(c.counts.values) for c in chunks))
        capacity = min(self.n_entries + n_rows * output.most_added_per_row, n_rows * n_genes)
        return SparseInMemory(self.shape, capacity, self._on_device, self._source.is_sparse_array)

    def require_room(self, dense_row_bytes: int, n_sparse: int) -> None:
        needed = self.shape[0] * dense_row_bytes + 8 * n_sparse * (self.n_entries or 0)
        free = (self.backend if self._on_device else select_backend("cpu", 1)).free_bytes()
        if needed > free:
            raise ValueError(
                f"The output needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of "
                f"{'GPU ' if self._on_device else ''}memory is free. Ask for fewer genes, or stream it to disk "
                "with `sct-gpu normalize IN -o OUT.h5ad`."
            )
