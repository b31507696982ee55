"""Writes a data set as `.h5ad` or `.zarr`, streaming whatever is large."""

import itertools
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
from anndata.io import read_elem, write_elem
from packaging.version import Version

from sct_gpu.backends.threads import map_ordered
from sct_gpu.io.atomic import staged
from sct_gpu.io.dataset import MAPPINGS, Dataset, Stored
from sct_gpu.io.file_sinks import ArrayWriter, SparseInFile
from sct_gpu.io.files import is_zarr
from sct_gpu.io.sources import Source
from sct_gpu.io.stored_arrays import StoredArray, reading
from sct_gpu.progress import progress_bar
from sct_gpu.settings import Settings

COPIED_ENTRIES = 1 << 21


def check_target(target: Path, inputs: Sequence[Path], force: bool) -> None:
    if target.suffix not in (".h5ad", ".zarr"):
        raise ValueError(f"The output's name must end in .h5ad or .zarr, and {target} does not.")
    resolved = target.resolve()
    for path in filter(Path.exists, inputs):
        inside = resolved in path.resolve().parents or (is_zarr(path) and path.resolve() in resolved.parents)
        if inside or (target.exists() and target.samefile(path)):
            raise ValueError(f"Writing {target} would change the input {path}. Choose another output.")
    if target.exists() and not force:
        raise ValueError(f"{target} exists. Pass --force (force=True) to replace it.")
    if target.is_dir() and not (target.suffix == ".zarr" and (is_zarr(target) or not any(target.iterdir()))):
        raise ValueError(f"{target} is a folder that is not a Zarr store, so it is not replaced.")


def _encode(group: Any, kind: str) -> None:
    group.attrs.update({"encoding-type": kind, "encoding-version": "0.1.0"})


@contextmanager
def new_store(target: Path) -> Iterator[Any]:
    """The root group, with its mappings. It takes the name `target` once the block has succeeded."""
    with staged(target) as draft:
        if target.suffix == ".zarr":
            import zarr

            root = zarr.open_group(draft, mode="w", zarr_format=3)
        else:
            # Without a chunk cache, a full disk fails the write itself, rather than a later flush.
            root = h5py.File(draft, "w", rdcc_nbytes=0)
        try:
            _encode(root, "anndata")
            for key in MAPPINGS:
                _encode(root.create_group(key), "dict")
            yield root
        finally:
            if isinstance(root, h5py.File):
                root.close()


def row_blocks(source: Source, settings: Settings) -> Iterator[Any]:
    """All rows as they are stored, read ahead."""
    source = source.ready(settings)
    cuts = np.searchsorted(source.offsets, np.arange(0, source.offsets[-1], COPIED_ENTRIES))
    bounds = itertools.pairwise(np.unique([0, *cuts, source.shape[0]]).tolist())
    return map_ordered(source.read, itertools.starmap(slice, bounds), 1)


def _write_source(group: Any, key: str, source: Source, settings: Settings) -> None:
    sink = SparseInFile(group, key, source.shape, source.ready(settings).dtype)
    with progress_bar("copying", source.shape[0], settings.progress) as advance:
        for block in row_blocks(source, settings):
            sink.put_host(block)
            advance(block.n_rows)
    sink.result()


def _folder(node: Any) -> Path:
    return Path(node.store.root) / node.path


def _copy(group: Any, key: str, stored: Stored, settings: Settings) -> None:
    """Within a format, chunks are copied without being unpacked."""
    node, in_hdf5 = stored.node, isinstance(stored.node, h5py.HLObject)
    kind = node.attrs.get("encoding-type")
    if in_hdf5 and isinstance(group, h5py.Group):
        group.copy(node, key, expand_external=True)
    elif not in_hdf5 and not isinstance(group, h5py.Group) and node.metadata.zarr_format == 3:
        shutil.copytree(_folder(node), _folder(group) / key, copy_function=shutil.copyfile)
    elif kind in ("csr_matrix", "csc_matrix"):
        _write_source(group, key, stored.source, settings)
    elif kind == "array" and node.ndim == 2 and node.dtype.kind in "biuf":
        writer = ArrayWriter(group, key, node.shape, node.dtype)
        for block in StoredArray(stored.name, node).blocks("copying", settings):
            writer.append(block)
        writer.finish()
    else:
        with reading(stored.name):
            value = read_elem(node)
        write_elem(group, key, value)


def _write(group: Any, key: str, value: Any, settings: Settings) -> None:
    if value is None or key in group:  # the outputs were computed straight into their places
        return
    if isinstance(value, Stored):
        _copy(group, key, value, settings)
    elif isinstance(value, Source):
        _write_source(group, key, value, settings)
    else:
        write_elem(group, key, value)


def write_rest(root: Any, data: Dataset, settings: Settings) -> None:
    """Everything that the store does not hold yet."""
    overrides: dict[str, Any] = {"allow_write_nullable_strings": True}
    if Version(version("anndata")) < Version("0.13"):  # early ones encode text by this setting, not by the store
        overrides["zarr_write_format"] = 3
    with anndata.settings.override(**overrides), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "zarr v3 autosharding")  # anndata 0.12 announces a default that suits us
        for key in ("obs", "var", "uns", "X"):
            _write(root, key, getattr(data, key), settings)
        for mapping in MAPPINGS:
            for key, value in getattr(data, mapping).items():
                _write(root[mapping], key, value, settings)
        if data.raw is not None:
            _encode(raw := root.create_group("raw"), "raw")
            _encode(raw.create_group("varm"), "dict")
            for key, value in {"X": data.raw.X, "var": data.raw.var}.items():
                _write(raw, key, value, settings)
            for key, value in data.raw.varm.items():
                _write(raw["varm"], key, value, settings)
