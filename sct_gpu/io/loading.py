"""Brings what was left on disk, on a device or in a Dask graph into host memory."""

from typing import Any

import numpy as np
import scipy.sparse
from anndata import AnnData
from anndata.io import read_elem

from sct_gpu.backends import to_host
from sct_gpu.io.dataset import MAPPINGS, Dataset, Stored
from sct_gpu.io.sources import Source, running_total
from sct_gpu.io.stored_arrays import StoredArray, reading
from sct_gpu.io.writing import row_blocks
from sct_gpu.settings import Settings


def loaded(value: Any) -> Any:
    if isinstance(value, Stored):
        with reading(value.name):
            return read_elem(value.node)
    if isinstance(value, Source):
        blocks = list(row_blocks(value, Settings(progress=False)))
        values, genes = (np.concatenate([block[field] for block in blocks]) for field in (0, 1))
        offsets = running_total(np.concatenate([np.diff(block.offsets) for block in blocks]))
        return scipy.sparse.csr_matrix((values, genes, offsets), shape=value.shape)
    return value


def to_anndata(data: Dataset) -> AnnData:
    mappings = {name: {key: loaded(value) for key, value in getattr(data, name).items()} for name in MAPPINGS}
    raw = None
    if data.raw is not None:
        raw = {
            "X": loaded(data.raw.X),
            "var": data.raw.var,
            "varm": {k: loaded(v) for k, v in data.raw.varm.items()},
        }
    return AnnData(loaded(data.X), data.obs, data.var, data.uns, raw=raw, **mappings)


def dense_rows(matrix: Any, rows: slice) -> Any:
    """Some rows of a dense matrix, computed or read if need be."""
    block = StoredArray(matrix.name, matrix.node)[rows] if isinstance(matrix, Stored) else matrix[rows]
    return block.compute() if hasattr(block, "compute") else block


def dense_on_host(matrix: Any) -> Any:
    return np.asarray(to_host(dense_rows(matrix, slice(None))))
