"""Finds the counts, and what is known about their cells and genes, in whatever the user passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from anndata import AnnData, Raw

from sct_gpu.backends.protocol import Host
from sct_gpu.io.combined import with_genes_at
from sct_gpu.io.dataset import Dataset, source_of
from sct_gpu.io.devices import device_of
from sct_gpu.io.files import as_files
from sct_gpu.io.record import RAW, Annotated, counts_layer, find_record
from sct_gpu.io.sources import Source, refuse_damaged
from sct_gpu.messages import some_of


@dataclass(frozen=True)
class Counts:
    source: Source
    obs: pd.DataFrame | None = None
    var: pd.DataFrame | None = None
    normalized: bool = False  # whether obs["sct_depth"], if it is there, describes these counts

    @property
    def gene_names(self) -> "pd.Index[str]":
        return pd.RangeIndex(self.source.shape[1]).astype(str) if self.var is None else self.var.index


def layer_names(adata: Annotated) -> list[str]:
    return [name for name in adata.layers if name is not None]  # anndata 0.13 lists X as None


def table_of(table: Any) -> pd.DataFrame:
    """`anndata.experimental.read_lazy` leaves `obs` and `var` on disk."""
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


def counts_in(adata: Annotated, layer: str | None) -> Counts:
    """Exactly this layer, or X. "raw" means `adata.raw` unless a layer has that name."""
    names, var = layer_names(adata), adata.var
    available = some_of([*names, *[RAW] * (adata.raw is not None)]) or "none"
    with device_of(adata):  # reading a view's matrix makes a copy
        if layer is None:
            name, matrix = "X", adata.X
        elif layer in names:
            name, matrix = f"Layer {layer!r}", adata.layers[layer]
        elif layer == RAW and adata.raw is not None:
            name, matrix, var = "raw.X", adata.raw.X, adata.raw.var
        else:
            raise ValueError(f"There is no layer {layer!r}. Layers: {available}.")
    if matrix is None:
        raise ValueError(f"There is no X. Name the counts with layer=. Layers: {available}.")
    source, var = source_of(name, matrix), table_of(var)
    if source.shape != (adata.n_obs, len(var)):
        refuse_damaged(source.name, f"its shape is {source.shape}, but obs and var say {(adata.n_obs, len(var))}")
    return Counts(source, table_of(adata.obs), var)


def raw_counts(adata: Annotated, layer: str | None) -> Counts:
    """Without `layer`, a normalized object gives the counts that it was normalized from."""
    if find_record(adata) is None or (layer is not None and layer != adata.uns["sct"]["storage"]["counts_layer"]):
        return counts_in(adata, layer)
    return replace(counts_in(adata, counts_layer(adata)), normalized=True)


def columns_in(var: pd.DataFrame, counts: Counts) -> Host | None:
    """The column of `var` for each gene of `raw`, or -1. None if the genes are the same."""
    own, wanted = counts.gene_names, var.index
    if own.equals(wanted):
        return None
    if len(repeated := wanted[wanted.duplicated()].union(own[own.duplicated()]).intersection(wanted)):
        raise ValueError(
            f"raw has other genes than var, and several are named {some_of(repeated)}. Make the names unique."
        )
    return wanted.get_indexer(own)


def aligned(counts: Counts, var: pd.DataFrame) -> Counts:
    """Those of the genes in `var`, which `raw` may exceed."""
    column = columns_in(var, counts)
    source = counts.source if column is None else with_genes_at(counts.source, column, len(var))
    return replace(counts, source=source, var=var)


def aligned_counts(adata: AnnData, layer: str | None) -> Counts:
    if not isinstance(adata, AnnData):
        raise ValueError(f"Expected an AnnData, not a {type(adata).__name__}.")
    return aligned(raw_counts(adata, layer), table_of(adata.var))


@contextmanager
def open_counts(data: Any, layer: str | None = None, obs: pd.DataFrame | None = None) -> Iterator[Counts]:
    if files := as_files(data):
        with files.open() as dataset:
            yield _with_obs(raw_counts(dataset, layer), obs)
    elif isinstance(data, AnnData | Dataset):
        yield _with_obs(raw_counts(data, layer), obs)
    elif layer is not None:
        raise ValueError(f"layer= needs an AnnData or a file, not a {type(data).__name__}.")
    elif isinstance(data, Raw):
        yield _with_obs(Counts(source_of("raw.X", data.X), var=data.var), obs)
    else:
        var = pd.DataFrame(index=data.columns.astype(str)) if isinstance(data, pd.DataFrame) else None
        yield _with_obs(Counts(source_of("The matrix", data), var=var), obs)


def _with_obs(counts: Counts, obs: pd.DataFrame | None) -> Counts:
    if obs is None:
        return counts
    if len(obs) != counts.source.shape[0]:
        raise ValueError(f"obs has {len(obs):,} rows, but the counts have {counts.source.shape[0]:,} cells.")
    return replace(counts, obs=obs, normalized=True)
