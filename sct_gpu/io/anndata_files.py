"""Reads `.h5ad` files and `.zarr` stores."""

import warnings
from pathlib import Path
from typing import Any

import anndata
from anndata.io import read_elem

from sct_gpu.io.dataset import MAPPINGS, Dataset, Raw, Stored
from sct_gpu.io.sources import check_header


def _table_length(table: Any) -> int:
    index = table[table.attrs["_index"]]
    return int((index if hasattr(index, "shape") else index["values"]).shape[0])


def _members(path: Path, root: Any, key: str) -> dict[str, Any]:
    names = root[key] if key in root else ()  # noqa: SIM401
    return {name: Stored(f"{path} ({key}/{name})", root[key][name]) for name in names}


def _matrix(path: Path, root: Any, key: str) -> Stored | None:
    is_there = key in root and root[key].attrs.get("encoding-type") != "null"
    return Stored(f"{path} ({key})", root[key]) if is_there else None


def read_anndata(path: Path, root: Any) -> Dataset:
    """Layouts from before anndata 0.8 are loaded whole."""
    if root.attrs.get("encoding-type") != "anndata":
        with warnings.catch_warnings(action="ignore"):  # about the layout and repeated names
            whole = anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
        return Dataset.from_anndata(str(path), whole)

    check_header(str(path), (_table_length(root["obs"]), _table_length(root["var"])), "f4")
    raw = None
    if "raw" in root and root["raw"].attrs.get("encoding-type") != "null":
        raw = Raw(_matrix(path, root, "raw/X"), read_elem(root["raw/var"]), _members(path, root, "raw/varm"))
    obs, var = read_elem(root["obs"]), read_elem(root["var"])
    uns: Any = read_elem(root["uns"]) if "uns" in root else {}
    return Dataset(_matrix(path, root, "X"), obs, var, uns, raw, **{key: _members(path, root, key) for key in MAPPINGS})
