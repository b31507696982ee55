"""Reads delimited text: a header of names, then a name and its counts on each line."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse

from sct_gpu.backends.protocol import Host
from sct_gpu.io.dataset import Dataset
from sct_gpu.io.sources import memory_source

Orientation = Literal["genes-by-cells", "cells-by-genes"]
SEPARATORS = "\t", ",", ";", "|", r"\s+"
SUFFIXES = ".csv", ".tsv", ".txt", ".tab"


def _line(path: Path, separator: str, skip: int) -> list[str]:
    line = pd.read_csv(
        path, sep=separator, header=None, dtype=str, na_filter=False, skiprows=skip, nrows=1, skipinitialspace=True
    )
    return line.iloc[0].to_list()


def _looks_like_counts(names: Any) -> bool:
    """Identifiers may be numbers, but then they are distinct."""
    return bool(pd.to_numeric(pd.Series(names), errors="coerce").notna().all()) and len(set(names)) < len(names)


def _separator(path: Path) -> str:
    """Names can hold any separator, so the one that yields the most numbers wins."""
    numbers = [pd.to_numeric(pd.Series(_line(path, s, 1)[1:]), errors="coerce").count() for s in SEPARATORS]
    if not max(numbers):
        raise ValueError(f"{path}: line 2 holds no counts. A table has one header line, then a name and counts a line.")
    return SEPARATORS[int(np.argmax(numbers))]


def _body_and_names(path: Path) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The body, and the names of its lines and of its columns, exactly as they are written."""
    separator = _separator(path)
    header = _line(path, separator, 0)
    as_written: dict[str, Any] = {"dtype": {0: str}, "keep_default_na": False, "na_values": [""], "low_memory": False}
    body = pd.read_csv(path, sep=separator, header=None, skiprows=1, skipinitialspace=True, **as_written)
    body = body.dropna(how="all")
    while body.iloc[:, -1].isna().all():  # a separator at the end of each line
        body, header = body.iloc[:, :-1], header[: -1 if header[-1] == "" else None]
    lines, body = body[0].fillna("").to_list(), body.iloc[:, 1:]
    if len(header) - body.shape[1] not in (0, 1):  # R leaves out the corner
        raise ValueError(f"{path}: the header has {len(header):,} fields, but lines hold {body.shape[1]:,} counts.")
    columns = header[-body.shape[1] :]
    if _looks_like_counts(lines) or _looks_like_counts(columns):
        raise ValueError(f"{path} needs names in its first line and its first column, but one of them holds counts.")
    return body, lines, columns


def _counts(path: Path, body: pd.DataFrame, lines: list[str], columns: list[str]) -> Host:
    has_text = body.select_dtypes(exclude="number").size
    counts = (body.apply(pd.to_numeric, errors="coerce") if has_text else body).to_numpy(np.float64)
    if np.isnan(counts).any():
        line, column = np.argwhere(np.isnan(counts))[0]
        found = "nothing" if pd.isna(value := body.iloc[line, column]) else repr(value)
        raise ValueError(f"{path} holds {found} in line {lines[line]!r}, column {columns[column]!r}: not a count.")
    for names, table in ((lines, counts), (columns, counts.T)):
        if len(table) > 2 and table[-1].any() and np.array_equal(table[-1], table[:-1].sum(axis=0)):
            raise ValueError(f"{path}: {names[-1]!r} holds the totals of the others. Remove it.")
    return counts


def read_table(path: Path, orientation: Orientation | None) -> Dataset:
    if orientation is None:
        raise ValueError(
            f"{path} is a table, which does not say whether its lines are genes or cells. Pass --orientation "
            "genes-by-cells (a line per gene) or cells-by-genes; in Python, sct_gpu.Files(..., orientation=)."
        )
    body, cells, genes = _body_and_names(path)
    counts = _counts(path, body, cells, genes)
    if orientation == "genes-by-cells":
        counts, cells, genes = counts.T, genes, cells
    source = memory_source(str(path), scipy.sparse.csr_matrix(counts))
    return Dataset(source, pd.DataFrame(index=pd.Index(cells)), pd.DataFrame(index=pd.Index(genes)))
