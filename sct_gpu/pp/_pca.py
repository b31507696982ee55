"""`sct_gpu.pp.pca`."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from sct_gpu.backends import BackendName
from sct_gpu.backends.protocol import Host
from sct_gpu.engine.opening import open_stream
from sct_gpu.engine.stream import Stream
from sct_gpu.io.changes import apply_changes, editable
from sct_gpu.io.inputs import raw_counts, table_of
from sct_gpu.io.loading import dense_on_host, dense_rows
from sct_gpu.io.record import DEPTH, RESIDUALS, Annotated, require_record
from sct_gpu.messages import some_of
from sct_gpu.model.fitted import Fitted
from sct_gpu.model.matching import GeneMatch, match_genes
from sct_gpu.model.pca import dense_pca, streamed_pca
from sct_gpu.model.population import Population
from sct_gpu.model.transform import place_cells, residual_output
from sct_gpu.pp._spot_check import some_rows
from sct_gpu.settings import Settings, check_count


def pca(
    adata: AnnData,
    *,
    n_comps: int = 50,
    backend: BackendName = "auto",
    n_jobs: int | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    copy: bool = False,
) -> AnnData | None:
    """The exact PCA of the variable genes' residuals, without holding them.

    It works from the counts and the stored model. If `obsm["X_sct"]` no longer follows from those, say
    because genes were dropped since, it works from `obsm["X_sct"]`.

    Parameters
    ----------
    n_comps
        The number of components, or as many as the data has if that is fewer.

    The other parameters are those of `sctransform`.

    Returns
    -------
    None, or the copy. These keys are written, as by `scanpy.pp.pca`:

    `obsm["X_pca"]`
        The scores, float32. Empty cells take no part and score zero.
    `varm["PCs"]`
        The loadings, zero for other genes. Each component's largest loading is positive.
    `uns["pca"]`
        `variance`, `variance_ratio` and `params`.
    """
    check_count("n_comps", n_comps)
    settings = Settings(backend, n_jobs, chunk_size, progress)
    with editable(adata, copy) as own:
        add_pca(own, n_comps, settings)
    return own if copy else None


def _from_counts(
    adata: Annotated, fitted: Fitted, genes: Host, settings: Settings
) -> tuple[Stream, GeneMatch, Population, Host]:
    counts = raw_counts(adata, None)
    match = match_genes(fitted, counts.var, counts.source.shape[1])
    columns = match.columns_of(genes)
    if (columns < 0).any():
        raise ValueError(
            f"The variable genes {some_of(fitted.names[genes[columns < 0]])} were dropped, and there is no "
            f"obsm[{RESIDUALS!r}] to take their residuals from. Run sctransform again."
        )
    stream = open_stream(counts.source, replace(settings, round_counts=fitted.options.round_counts), len(genes) // 4)
    return stream, match, place_cells(stream, match, counts.obs, DEPTH), columns


def _agrees(stored: Any, stream: Stream, match: GeneMatch, population: Population, columns: Host) -> bool:
    rows = some_rows(stream.shape[0])
    expected = stream.only(rows).collect("check", [residual_output(match, population.take(rows), columns)])[0]
    found = np.concatenate([dense_on_host(dense_rows(stored, slice(row, row + 1))) for row in rows.tolist()])
    return np.allclose(found, dense_on_host(expected), rtol=1e-3, atol=1e-3)


def add_pca(adata: Annotated, n_comps: int, settings: Settings) -> None:
    record = require_record(adata)
    fitted, genes, stored = (Fitted.from_record(record), record["storage"]["columns"], adata.obsm.get(RESIDUALS))
    var = table_of(adata.var)
    in_var = match_genes(fitted, var, len(var)).columns_of(genes)
    if stored is not None and dense_rows(stored, slice(0, 1)).shape[1:] != genes.shape:
        raise ValueError(f"obsm[{RESIDUALS!r}] no longer has the {len(genes):,} columns that uns['sct'] names.")
    try:
        job = _from_counts(adata, fitted, genes, settings)
    except ValueError:
        if stored is None:
            raise
        job = None
    if job is not None and (stored is None or _agrees(stored, *job)):
        components, scores = streamed_pca(*job, n_comps)
    else:
        components, scores = dense_pca(stored, np.asarray(adata.obs[DEPTH]) > 0, n_comps, settings)

    loadings = np.zeros((len(var), len(components.variance)), np.float32)
    loadings[in_var[in_var >= 0]] = components.loadings[in_var >= 0]
    summary = {
        "params": {"zero_center": True, "use_highly_variable": True, "mask_var": "highly_variable", "obsm": RESIDUALS},
        "variance": components.variance,
        "variance_ratio": components.variance / (components.total_variance or 1),
    }
    apply_changes(adata, {("obsm", "X_pca"): scores, ("varm", "PCs"): loadings, ("uns", "pca"): summary})
