"""The two routes to a PCA of residuals: from the counts, and from a matrix that holds them."""

from typing import Any

import numpy as np

from sct_gpu.backends import select_backend
from sct_gpu.backends.arrays import array_module, on_device
from sct_gpu.backends.limits import blas_threads
from sct_gpu.backends.protocol import Host
from sct_gpu.engine.stream import Stream
from sct_gpu.io.loading import dense_on_host, dense_rows
from sct_gpu.messages import stage
from sct_gpu.model.components import Components
from sct_gpu.model.covariance import MOST_WORKERS, residual_products
from sct_gpu.model.matching import GeneMatch
from sct_gpu.model.population import Population
from sct_gpu.model.transform import residual_output
from sct_gpu.settings import Settings

STORED_BLOCK_ENTRIES = 1 << 24


def streamed_pca(
    stream: Stream, match: GeneMatch, population: Population, columns: Host, n_comps: int
) -> tuple[Components, Any]:
    n_threads, filled = stream.backend.n_threads, population.sample >= 0
    residuals = residual_output(match, population, columns)
    if stream.shape[0] < len(columns):
        block = dense_on_host(stream.collect("residuals", [residuals])[0])[filled]
        with stage("eigenvectors"), blas_threads(n_threads):
            components = Components.of_few_cells(block, n_comps, True, stream.backend)
    else:
        with blas_threads(-(-n_threads // MOST_WORKERS)):
            totals, gram, order = residual_products(stream, match, population, columns)
        with stage("eigenvectors"), blas_threads(n_threads):
            ordered = Components.of_products(totals, gram, int(filled.sum()), n_comps, stream.backend)
        components = ordered.take(np.argsort(order))
    return components, stream.collect("scores", [components.scores_of(residuals, filled)])[0]


def _finite(values: Host) -> Host:
    if not np.isfinite(values).all():
        raise ValueError("The stored residuals hold values that are not finite. Normalize again.")
    return values


def dense_pca(
    residuals: Any, filled: Host, n_comps: int, settings: Settings, center: bool = True
) -> tuple[Components, Any]:
    device = on_device(residuals)
    backend = select_backend(settings.backend, settings.n_jobs, residuals.device.id if device else None)
    width = dense_rows(residuals, slice(0, 1)).shape[1]
    step = settings.chunk_size or STORED_BLOCK_ENTRIES // width + 1
    parts = [slice(start, start + step) for start in range(0, len(filled), step)]

    def block_of(rows: slice) -> Any:
        return backend.upload(dense_rows(residuals, rows).astype(np.float32, copy=False))

    def from_products() -> Components:
        xp = backend.xp
        totals, gram = xp.zeros(width), xp.zeros((width, width), np.float32)
        for block in map(block_of, parts):
            totals += block.sum(axis=0, dtype=np.float64)
            gram += block.T @ block
        totals = _finite(backend.download(totals)) * center
        return Components.of_products(totals, backend.download(gram), int(filled.sum()), n_comps, backend)

    def compute(_worker: int) -> tuple[Components, Any]:
        if len(filled) < width:
            block = _finite(dense_on_host(residuals)[filled].astype(np.float32, copy=False))
            components = Components.of_few_cells(block, n_comps, center, backend)
        else:
            components = from_products()
        project = components.projector(backend)
        scores = array_module(device).empty((len(filled), len(components.variance)), np.float32)
        for rows in parts:
            backend.copy_into(scores[rows], project(block_of(rows), filled[rows]))
        return components, scores

    with blas_threads(backend.n_threads):
        return backend.run(compute, 1)[0]
