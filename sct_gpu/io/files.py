"""Opens the files that users bring."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias, get_args

import h5py

from sct_gpu.io import cell_ranger, tables
from sct_gpu.io.anndata_files import read_anndata
from sct_gpu.io.dataset import Dataset
from sct_gpu.io.joining import join
from sct_gpu.io.stored_arrays import reading
from sct_gpu.io.tables import Orientation
from sct_gpu.settings import check_choice

PathLike: TypeAlias = str | os.PathLike[str]
PACKED_SUFFIXES = ".gz", ".bz2", ".xz", ".zip"


def is_zarr(path: Path) -> bool:
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


class Files:
    """Count files, and how to read them. Where no option is needed, a path or a list of paths does as well.

    Parameters
    ----------
    paths
        `.h5ad`, `.zarr`, Cell Ranger `.h5`, Matrix Market folders or files, or text tables. Several are
        joined on their genes' identifiers, and `obs["source"]` names each cell's input.
    genome
        The genome to take from Cell Ranger files that have several.
    orientation
        For tables: "genes-by-cells" if each line is a gene, "cells-by-genes" if it is a cell.
    """

    def __init__(self, *paths: PathLike, genome: str | None = None, orientation: Orientation | None = None) -> None:
        check_choice("orientation", orientation, (None, *get_args(Orientation)))
        self.paths, self.genome, self.orientation = [Path(path) for path in paths], genome, orientation
        if not paths or len({path.resolve() for path in self.paths}) < len(paths):
            raise ValueError("Name one or more input files, each once.")

    @contextmanager
    def open(self) -> Iterator[Dataset]:
        with ExitStack() as files:
            parts = [self._open_one(path, files) for path in self.paths]
            yield parts[0] if len(parts) == 1 else join(self.paths, parts)

    def _open_one(self, path: Path, files: ExitStack) -> Dataset:
        if not path.exists():
            raise ValueError(f"{path} does not exist.")
        suffix = Path(path.stem if path.suffix.lower() in PACKED_SUFFIXES else path.name).suffix.lower()
        with reading(str(path)):
            if is_zarr(path):
                import zarr

                return read_anndata(path, zarr.open_group(path, mode="r"))
            if path.is_dir() or suffix == ".mtx":
                return cell_ranger.read_matrix_market(
                    cell_ranger.find_matrix(path) if path.is_dir() else path, self.genome
                )
            if suffix in tables.SUFFIXES:
                return tables.read_table(path, self.orientation)
            file = files.enter_context(h5py.File(path, "r"))
            if "obs" in file and "var" in file:
                return read_anndata(path, file)
            if cell_ranger.is_cell_ranger(file):
                return cell_ranger.read_h5(path, file, self.genome)
        raise ValueError(f"{path} is an HDF5 file, but neither AnnData nor a Cell Ranger count matrix.")


def as_files(data: Any) -> Files | None:
    """None if `data` is not a path, several of them, or `Files`."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return Files(*paths)
    return data if isinstance(data, Files) else None
