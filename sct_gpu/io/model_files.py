"""Saved models: the record, in AnnData's HDF5 encoding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
from anndata.io import read_elem, write_elem

from sct_gpu.io.atomic import staged
from sct_gpu.io.record import KEY, check_version


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    with staged(path) as draft, h5py.File(draft, "w") as file:
        write_elem(file, KEY, record)


def read_record(path: Path) -> tuple[Mapping[str, Any], Any]:
    """From a saved model, or from a normalized `.h5ad`, whose `var` is returned too."""
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    try:
        with h5py.File(path, "r") as file:
            record = read_elem(file[KEY] if KEY in file else file[f"uns/{KEY}"])
            var = None if KEY in file else read_elem(file["var"])
        check_version(record, str(path))
    except (OSError, KeyError) as error:
        raise ValueError(f"{path} is not a saved sct_gpu model, or it is damaged.") from error
    return record, var
