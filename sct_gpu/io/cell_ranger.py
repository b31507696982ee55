"""Reads Cell Ranger's `.h5` files and Matrix Market folders, versions 2 and 3."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from sct_gpu.io.combined import keeping_genes
from sct_gpu.io.dataset import Dataset
from sct_gpu.io.sources import Source, check_header, memory_source, refuse_damaged
from sct_gpu.io.stored_arrays import reading
from sct_gpu.io.stored_sources import StoredRows
from sct_gpu.messages import some_of, warn

GENE_EXPRESSION = "Gene Expression"
MATRIX_NAMES = "matrix.mtx", "matrix.mtx.gz"
MOST_ENTRIES_PER_BYTE = 200  # a line has six bytes or more, and gzip shrinks by 1,032 to 1 at most


def _choose_genome(path: Path, found: list[str], genome: str | None) -> str:
    if genome is None and len(found) == 1:
        return found[0]
    if genome is None or genome not in found:
        raise ValueError(
            f"{path} has the genomes {some_of(found)}. Choose one with --genome, or sct_gpu.Files(..., genome=)."
        )
    return genome


def _check_sizes(path: Path, shape: tuple[int, int], n_barcodes: int, n_genes: int) -> None:
    check_header(str(path), shape, "f4")
    if shape != (n_barcodes, n_genes):
        refuse_damaged(
            str(path), f"it has {n_barcodes:,} barcodes and {n_genes:,} genes for {shape[0]:,} x {shape[1]:,} counts"
        )


def _expression(path: Path, source: Source, barcodes: Any, var: pd.DataFrame, genome: str | None) -> Dataset:
    kept = np.ones(len(var), bool)
    if "feature_types" in var:
        kept = (var["feature_types"] == GENE_EXPRESSION).to_numpy(copy=True)
        others = some_of(var["feature_types"][~kept].unique())
        if not kept.any():
            raise ValueError(f"{path} has no gene expression, only {others}.")
        if not kept.all():
            warn(f"{path}: using gene expression only, and leaving out {(~kept).sum():,} features of type {others}.")
    if "genome" in var:
        kept &= (var["genome"] == _choose_genome(path, list(var["genome"][kept].unique()), genome)).to_numpy()
    elif genome is not None:
        raise ValueError(f"{path} does not say which genome a gene is from, so --genome does not apply.")
    return Dataset(keeping_genes(source, kept), pd.DataFrame(index=pd.Index(list(barcodes))), var[kept].copy())


def is_cell_ranger(file: h5py.File) -> bool:
    return any(isinstance(group, h5py.Group) and "barcodes" in group for group in file.values())


def read_h5(path: Path, file: h5py.File, genome: str | None) -> Dataset:
    """The file holds genes x cells by columns, which is cells x genes by rows."""
    if "matrix" in file:
        group, names = file["matrix"], "features/name"
        columns = {"gene_ids": "features/id", "feature_types": "features/feature_type", "genome": "features/genome"}
    else:
        group, names = file[_choose_genome(path, list(file), genome)], "gene_names"
        columns, genome = {"gene_ids": "genes"}, None
    n_genes, n_cells = map(int, group["shape"][:])
    _check_sizes(path, (n_cells, n_genes), len(group["barcodes"]), len(group[names]))
    source = StoredRows(str(path), (n_cells, n_genes), group)

    def text(key: str) -> list[str]:
        return list(group[key].asstr("utf-8")[:])

    var = pd.DataFrame({name: text(key) for name, key in columns.items() if key in group}, pd.Index(text(names)))
    return _expression(path, source, text("barcodes"), var, genome)


def find_matrix(folder: Path) -> Path:
    found = sorted(path for name in MATRIX_NAMES for path in folder.glob(f"*{name}") if path.name[0] != ".")
    if len({path.name.removesuffix(".gz") for path in found}) != 1:
        raise ValueError(
            f"{folder} holds several matrices ({some_of(path.name for path in found)}). Pass those files themselves."
            if found
            else f"{folder} is neither a Zarr store nor a folder with a matrix.mtx."
        )
    return found[0]


def _beside(matrix: Path, *names: str) -> pd.DataFrame:
    prefix = matrix.name.removesuffix(".gz").removesuffix(".mtx").removesuffix("matrix")
    options = [matrix.with_name(f"{prefix}{name}.tsv{ending}") for name in names for ending in ("", ".gz")]
    for path in filter(Path.exists, options):
        with reading(str(path)):
            return pd.read_csv(path, sep="\t", header=None, dtype=str, na_filter=False)
    raise ValueError(f"{matrix} needs {' or '.join(path.name for path in options[::2])} beside it, gzipped or not.")


def read_matrix_market(path: Path, genome: str | None) -> Dataset:
    import scipy.io

    barcodes, genes = _beside(path, "barcodes")[0], _beside(path, "features", "genes")
    with reading(str(path)):
        n_genes, n_cells, n_entries, *_ = scipy.io.mminfo(path)
        _check_sizes(path, (n_cells, n_genes), len(barcodes), len(genes))
        if n_entries > path.stat().st_size * MOST_ENTRIES_PER_BYTE:
            refuse_damaged(str(path), f"it claims {n_entries:,} entries, more than its size can hold")
        matrix = scipy.sparse.csr_matrix(scipy.io.mmread(path, spmatrix=False).T)
    columns = {name: genes[i].to_list() for name, i in (("gene_ids", 0), ("feature_types", 2)) if i in genes}
    var = pd.DataFrame(columns, pd.Index(genes[min(1, genes.shape[1] - 1)].to_list()))
    return _expression(path, memory_source(str(path), matrix), barcodes, var, genome)
