"""Reads delimited text: a header of names, then a name and its counts on each line."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse

from sct_gpu.io.dataset import Dataset
from sct_gpu.io.sources import memory_source

Orientation = Literal["genes-by-cells", "cells-by-genes"]
SEPARATORS = "\t", ",", ";", "|", r"\s+"
SUFFIXES = ".csv", ".tsv", ".txt", ".tab"


def _line(path: Path, separator: str, skip: int) -> list[str]:
    line = pd.read_csv(path, sep=separator, header=None, dtype=str, na_filter=False, skiprows=skip, nrows=1)
    return line.iloc[0].to_list()


def _looks_like_counts(names: Any) -> bool:
    """Identifiers may be numbers, but then they are distinct."""
    return bool(pd.to_numeric(pd.Series(names), errors="coerce").notna().all()) and len(set(names)) < len(names)


def read_table(path: Path, orientation: Orientation | None) -> Dataset:
    if orientation is None:
        raise ValueError(
            f"{path} is a table, which does not say whether its lines are genes or cells. Pass --orientation "
            "genes-by-cells (a line per gene) or cells-by-genes; in Python, sct_gpu.Files(..., orientation=)."
        )
    # Names can hold any separator, so the one that yields the most numbers wins.
    numbers = [pd.to_numeric(pd.Series(_line(path, s, 1)[1:]), errors="coerce").count() for s in SEPARATORS]
    separator = SEPARATORS[int(np.argmax(numbers))]
    if not max(numbers):
        raise ValueError(
            f"{path}: line 2 holds no counts. A table has one header line, then a name and counts on each."
        )
    header = _line(path, separator, 0)
    body = pd.read_csv(
        path,
        sep=separator,
        header=None,
        skiprows=1,
        dtype={0: str},
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    ).dropna(how="all")
    while body.iloc[:, -1].isna().all():  # a separator at the end of each line
        body, header = body.iloc[:, :-1], header[: -1 if header[-1] == "" else None]
    lines, body = body[0].fillna("").to_list(), body.iloc[:, 1:]
    if len(header) - body.shape[1] not in (0, 1):  # R leaves out the corner
        raise ValueError(f"{path}: the header has {len(header):,} fields, but lines hold {body.shape[1]:,} counts.")
    columns = header[-body.shape[1] :]
    if _looks_like_counts(lines) or _looks_like_counts(columns):
        raise ValueError(f"{path} needs names in its first line and its first column, but one of them holds counts.")

    text = body.select_dtypes(exclude="number")
    counts = (body.apply(pd.to_numeric, errors="coerce") if text.size else body).to_numpy(np.float64)
    if np.isnan(counts).any():
        line, column = np.argwhere(np.isnan(counts))[0]
        value = body.iloc[line, column]
        found = "nothing" if pd.isna(value) else repr(value)
        raise ValueError(
            f"{path} holds {found} in line {lines[line]!r}, column {columns[column]!r}, where a count belongs."
        )
    cells, genes = (columns, lines) if orientation == "genes-by-cells" else (lines, columns)
    matrix = scipy.sparse.csr_matrix(counts.T if orientation == "genes-by-cells" else counts)
    return Dataset(
        memory_source(str(path), matrix), pd.DataFrame(index=pd.Index(cells)), pd.DataFrame(index=pd.Index(genes))
    )
