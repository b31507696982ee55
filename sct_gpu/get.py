"""Labelled values from a normalized AnnData."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sct_gpu.backends import BackendName
from sct_gpu.backends.arrays import array_module, on_device
from sct_gpu.io.devices import device_of
from sct_gpu.io.loading import dense_on_host
from sct_gpu.io.record import RESIDUALS, require_record
from sct_gpu.model.fitted import Fitted
from sct_gpu.model.matching import model_positions
from sct_gpu.model.sct_model import SCTModel

__all__ = ["residuals_df"]


def residuals_df(
    adata: AnnData, genes: Any = None, *, backend: BackendName = "auto", n_jobs: int | None = None
) -> pd.DataFrame:
    """The residuals of any genes, variable or not, as a cells x genes table in host memory.

    Parameters
    ----------
    genes
        Names, or positions among the genes that the model was fitted on. By default the variable genes.
        Those that `obsm["X_sct"]` lacks are computed from the counts and the stored model.
    """
    record = require_record(adata)
    fitted, stored = Fitted.from_record(record), record["storage"]["columns"]
    wanted = stored if genes is None else model_positions(fitted, genes)
    columns = pd.Index(stored).get_indexer(pd.Index(wanted))
    known = (columns >= 0) & (RESIDUALS in adata.obsm)
    parts = []
    if known.any():
        with device_of(adata):
            residuals: Any = adata.obsm[RESIDUALS]
            xp = array_module(on_device(residuals))
            parts.append(dense_on_host(xp.take(residuals, xp.asarray(columns[known]), axis=1)))
    if not known.all():
        computed = SCTModel(fitted).residuals(adata, genes=wanted[~known], backend=backend, n_jobs=n_jobs)
        parts.append(dense_on_host(computed))
    values = parts[0]
    if len(parts) == 2:
        values = np.empty((adata.n_obs, len(wanted)), np.float32)
        values[:, known], values[:, ~known] = parts
    names = pd.Index(list(record["genes"])) if genes is None else fitted.names[wanted]
    return pd.DataFrame(values.astype(np.float32, copy=False), adata.obs_names, names, copy=False)
