"""Labelled values from a normalized AnnData."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from sct_gpu.backends import BackendName
from sct_gpu.backends.arrays import array_module, on_device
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
    values = np.empty((adata.n_obs, len(wanted)), np.float32)
    if known.any():
        residuals: Any = adata.obsm[RESIDUALS]
        values[:, known] = dense_on_host(residuals[:, array_module(on_device(residuals)).asarray(columns[known])])
    if not known.all():
        computed = SCTModel(fitted).residuals(adata, genes=wanted[~known], backend=backend, n_jobs=n_jobs)
        values[:, ~known] = dense_on_host(computed)
    names = pd.Index(list(record["genes"])) if genes is None else fitted.names[wanted]
    return pd.DataFrame(values, adata.obs_names, names, copy=False)
