"""Writes counts in the formats that users bring."""

import gzip
import warnings

import h5py
import numpy as np
import scipy.io


def write(adata, path, **options):
    with warnings.catch_warnings(action="ignore"):  # about Zarr's versions
        adata.write_zarr(path) if path.suffix == ".zarr" else adata.write_h5ad(path, **options)
    return path


def text(values):
    return np.array([str(value).encode() for value in values])


def cell_ranger_h5(adata, path, version=3, genomes=("GRCh38",), types=None):
    with h5py.File(path, "w") as file:
        for name in ("matrix",) if version == 3 else genomes:
            arrays = {
                "data": adata.X.data.astype("i4"),
                "indices": adata.X.indices.astype("i8"),
                "indptr": adata.X.indptr.astype("i8"),
                "shape": adata.shape[::-1],
                "barcodes": text(adata.obs_names),
                ("features/name" if version == 3 else "gene_names"): text(adata.var_names),
                ("features/id" if version == 3 else "genes"): text("id_" + adata.var_names),
            }
            if version == 3:
                arrays["features/feature_type"] = text(types or ["Gene Expression"] * adata.n_vars)
                arrays["features/genome"] = text(np.resize(genomes, adata.n_vars))
            for key, values in arrays.items():
                file.create_dataset(f"{name}/{key}", data=values, compression="gzip", shuffle=True)
    return path


def matrix_market(adata, folder, version=3, prefix=""):
    folder.mkdir(exist_ok=True)
    opener, ending = (gzip.open, ".gz") if version == 3 else (open, "")
    genes = [f"id_{name}\t{name}" + "\tGene Expression" * (version == 3) for name in adata.var_names]
    for name, lines in (("barcodes", adata.obs_names), ("features" if version == 3 else "genes", genes)):
        with opener(folder / f"{prefix}{name}.tsv{ending}", "wb") as file:
            file.write("\n".join([*lines, ""]).encode())
    with opener(folder / f"{prefix}matrix.mtx{ending}", "wb") as file:
        scipy.io.mmwrite(file, adata.X.T.astype(int))
    return folder


def table(adata, path, separator=",", newline="\n", corner="gene", start="", end="", quote=""):
    def line(fields):
        return separator.join(fields) + end

    header = line([*([] if corner is None else [corner]), *(quote + name + quote for name in adata.obs_names)])
    rows = zip(adata.var_names, adata.X.T.toarray().astype(int).astype(str), strict=True)
    data = (start + newline.join([header, *(line([quote + name + quote, *row]) for name, row in rows), ""])).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path
