"""Cross products of residual columns that are sparse but for a smooth part. A GPU does better densely."""

import numpy as np

from sct_gpu.backends.cpu.jit import frozen, kernel
from sct_gpu.backends.cpu.vectors import TILE, add_tile_rows
from sct_gpu.backends.protocol import Csr, Host


@kernel
def _split_off(
    genes: Host,
    offsets: Host,
    rare_of_gene: Host,
    block: Host,
    features: Host,
    shares: Host,
    smooth: Host,
    columns: Host,
    values: Host,
    ends: Host,
) -> None:
    n_rare = smooth.shape[1]
    filled = np.uint64(0)
    for row in range(len(block)):
        row_genes, first = genes[offsets[row] : offsets[row + 1]], filled
        for i in range(len(row_genes)):
            columns[filled] = rare_of_gene[row_genes[i]]
            filled += np.uint64(columns[filled] < n_rare)
        residuals, own_columns, own = (
            block[row, block.shape[1] - n_rare :],
            columns[first:filled],
            values[first:filled],
        )
        for i in range(len(own)):
            own[i] = residuals[own_columns[i]]
        for f in range(features.shape[1]):
            share = shares[row, f]
            if share != 0:
                part = smooth[features[row, f]]
                for i in range(len(own)):
                    own[i] -= share * part[own_columns[i]]
                columns[filled], values[filled] = n_rare + features[row, f], share
                filled += np.uint64(1)
        ends[row] = filled


@kernel
def _by_column(columns: Host, values: Host, ends: Host, cursor: Host, entries: Host, rows: Host, factors: Host) -> None:
    for i in range(ends[-1]):
        cursor[columns[i] + 2] += 1
    for column in range(2, len(cursor)):
        cursor[column] += cursor[column - 1]
    for row in range(len(ends)):
        for i in range(ends[row - 1] if row else 0, ends[row]):
            at = np.uint64(cursor[columns[i] + 1])
            cursor[columns[i] + 1] += 1
            entries[at], rows[at], factors[at] = i, row, values[i]


@kernel
def _add_sparse_products(
    columns: Host, values: Host, ends: Host, starts: Host, entries: Host, rows: Host, sums: Host, gram: Host
) -> None:
    """Column by column, so that the sums being added to stay in the L1 cache."""
    n_dense = gram.shape[1] - len(gram)
    for column in range(len(gram)):
        for k in range(np.uint64(starts[column]), np.uint64(starts[column + 1])):
            value = values[entries[k]]
            for i in range(np.uint64(entries[k]), np.uint64(ends[rows[k]])):
                sums[columns[i]] += value * values[i]
        part, total = sums[column:], gram[column, n_dense + column :]
        for j in range(len(part) * (starts[column] < starts[column + 1])):
            total[j] += part[j]
            part[j] = 0


@kernel
def _add_mixed_products(starts: Host, rows: Host, factors: Host, block: Host, tile: Host, gram: Host) -> None:
    """A few dense columns at a time, so that they stay in the L2 cache."""
    for first in range(0, gram.shape[1] - len(gram), TILE):
        for row in range(len(block)):
            own = block[row, first:]
            for j in range(TILE):
                tile[row, j] = own[j]
        for column in range(len(gram)):
            add_tile_rows(gram, column * gram.shape[1] + first, tile, rows, factors, starts[column], starts[column + 1])


def add_sparse_products(
    counts: Csr, rare_of_gene: Host, block: Host, features: Host, shares: Host, smooth: Host, gram: Host
) -> None:
    """`block` is `[D, S + F @ smooth]`, where D's width is a multiple of `TILE` and S has the pattern of `counts`.

    Row r of F holds `shares[r]` at the rising `features[r]`. With `A = [S, F]`, this adds `A.T @ D` and the
    upper triangle of `A.T @ A`, side by side, to `gram`.
    """
    capacity = len(counts.genes) + shares.size + 1
    columns, values, ends = (
        np.empty(capacity, np.uint32),
        np.empty(capacity, np.float32),
        np.empty(len(block), np.int64),
    )
    pattern = frozen(counts.genes, np.uint32), frozen(counts.offsets), rare_of_gene.view(np.uint32)
    _split_off(*pattern, block, features, shares, smooth, columns, values, ends)
    starts, factors = np.zeros(len(gram) + 2, np.int64), np.empty(ends[-1], np.float32)
    entries, rows = np.empty((2, ends[-1]), np.uint32)
    _by_column(columns, values, ends, starts, entries, rows, factors)
    _add_sparse_products(columns, values, ends, starts, entries, rows, np.zeros(len(gram), np.float32), gram)
    _add_mixed_products(starts, rows, factors, block, np.empty((len(block), TILE), np.float32), gram)
