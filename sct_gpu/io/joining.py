"""Several data sets as one: cells one after the other, over the union of their genes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata.io import read_elem

from sct_gpu.io.combined import Stacked, with_genes_at
from sct_gpu.io.dataset import MAPPINGS, Dataset, Raw, Stored, source_of
from sct_gpu.io.record import STAMP, layer_of_moved_counts, put_in_x
from sct_gpu.messages import some_of, warn

SOURCE = "source"


def _labels(paths: Sequence[Path]) -> list[str]:
    """The shortest of name, folder and path that tells the inputs apart."""
    names = [Path(path.resolve().name.removesuffix(".gz")) for path in paths]
    stems = [
        p.resolve().name if p.is_dir() and p.suffix != ".zarr" else n.stem for p, n in zip(paths, names, strict=True)
    ]
    candidates = ([stem.removesuffix("_matrix") for stem in stems], [path.resolve().parent.name for path in paths])
    return next((labels for labels in candidates if len(set(labels)) == len(paths)), list(map(str, paths)))


def _join_genes(tables: list[pd.DataFrame], labels: list[str]) -> tuple[pd.DataFrame, list[Any]]:
    """The joined table, and the column in it of each input's genes."""
    by_id = all("gene_ids" in table for table in tables)
    identifiers = [pd.Index(table["gene_ids"].astype(str)) if by_id else table.index for table in tables]
    if all(own.equals(identifiers[0]) for own in identifiers):
        union, columns = identifiers[0], [np.arange(len(identifiers[0]))] * len(tables)
    else:
        for label, own in zip(labels, identifiers, strict=True):
            if own.has_duplicates:
                raise ValueError(
                    f"{label} cannot be joined: several genes are named {some_of(own[own.duplicated()].unique())}."
                )
        union = identifiers[0].append(identifiers[1:]).unique()
        columns = [union.get_indexer(own) for own in identifiers]
        n_shared = np.count_nonzero(np.bincount(np.concatenate(columns)) == len(tables))
        if not n_shared:
            raise ValueError(
                f"No gene is in all of {some_of(labels)}. Their identifiers differ, or a table is transposed."
            )
        if n_shared < len(union):
            warn(f"{len(union) - n_shared:,} of {len(union):,} genes are missing from some inputs; they get zeros.")
    first = np.unique(np.concatenate(columns), return_index=True)[1]
    return _stack(tables).iloc[first].copy(), columns


def _stack(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Columns that some tables lack get a type that can be stored with missing values."""
    stacked = pd.concat(tables)
    for name in stacked.columns[[pd.api.types.is_string_dtype(t) for t in stacked.dtypes]]:
        column = stacked[name]
        if pd.api.types.infer_dtype(column) == "boolean":
            stacked[name] = column.astype("boolean")
        elif column.isna().any() or any(isinstance(t[name].dtype, pd.CategoricalDtype) for t in tables if name in t):
            stacked[name] = pd.Categorical(column.map(str, na_action="ignore"))
        else:
            stacked[name] = column.map(str)
    return stacked


def _stack_matrices(matrices: list[Any], columns: list[Any], n_genes: int, name: str) -> Stacked | None:
    if any(matrix is None for matrix in matrices):
        return None
    parts = [with_genes_at(source_of(name, m), own, n_genes) for m, own in zip(matrices, columns, strict=True)]
    return Stacked(name, parts)


def _stack_embeddings(values: list[Any]) -> Any:
    values = [read_elem(value.node) if isinstance(value, Stored) else value for value in values]
    if all(isinstance(value, np.ndarray) and value.shape[1:] == values[0].shape[1:] for value in values):
        return np.concatenate(values)
    return _stack(values) if all(isinstance(value, pd.DataFrame) for value in values) else None


def join(paths: Sequence[Path], parts: list[Dataset]) -> Dataset:
    """Keeps what all inputs have for each cell, and warns of the rest."""
    labels = _labels(paths)
    for label, part in zip(labels, parts, strict=True):
        if SOURCE in part.obs:
            raise ValueError(f"{label} has a column obs[{SOURCE!r}], which joining would overwrite. Rename it.")
        layer = layer_of_moved_counts(part)
        if put_in_x(part) and layer in part.layers:  # the record does not carry over, so X is the raw counts again
            part.X, part.obs = part.layers.pop(layer), part.obs.drop(columns=STAMP, errors="ignore")
    var, columns = _join_genes([part.var for part in parts], labels)
    obs = _stack([part.obs for part in parts])
    obs[SOURCE] = pd.Categorical.from_codes(np.repeat(range(len(parts)), [p.n_obs for p in parts]), pd.Index(labels))
    joined = Dataset(_stack_matrices([part.X for part in parts], columns, len(var), "The joined X"), obs, var)

    for key in parts[0].layers:
        joined.layers[key] = _stack_matrices([p.layers.get(key) for p in parts], columns, len(var), f"Layer {key!r}")
    for key in parts[0].obsm:
        joined.obsm[key] = _stack_embeddings([part.obsm.get(key) for part in parts])
    joined.layers, joined.obsm = ({k: v for k, v in m.items() if v is not None} for m in (joined.layers, joined.obsm))
    if len(raws := [part.raw for part in parts if part.raw is not None]) == len(parts):
        raw_var, raw_columns = _join_genes([raw.var for raw in raws], labels)
        joined.raw = Raw(_stack_matrices([raw.X for raw in raws], raw_columns, len(raw_var), "raw"), raw_var, {})

    lost = {
        f"{m}/{key}"
        for m in (*MAPPINGS, "uns")
        for p in parts
        for key in getattr(p, m)
        if key not in getattr(joined, m)
    }
    if lost := lost | ({"raw"} if raws and joined.raw is None else set()):
        warn(f"These cannot be joined across the inputs and are left out: {some_of(sorted(lost), 20)}.")
    return joined
