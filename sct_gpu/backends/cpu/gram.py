"""Cross products of residual columns that are sparse but for a smooth part. A GPU does better densely."""

import numpy as np

from sct_gpu.backends.cpu.jit import frozen, kernel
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
def _by_column(columns: Host, ends: Host, cursor: Host, entries: Host, rows: Host) -> None:
    for i in range(ends[-1]):
        cursor[columns[i] + 2] += 1
    for column in range(2, len(cursor)):
        cursor[column] += cursor[column - 1]
    for row in range(len(ends)):
        for i in range(ends[row - 1] if row else 0, ends[row]):
            at = np.uint64(cursor[columns[i] + 1])
            cursor[columns[i] + 1] += 1
            entries[at], rows[at] = i, row


@kernel
def _add_products(
    columns: Host,
    values: Host,
    ends: Host,
    starts: Host,
    entries: Host,
    rows: Host,
    dense: Host,
    sums: Host,
    gram: Host,
) -> None:
    """Column by column, so that the sums being added to stay in the L1 cache."""
    n_dense = dense.shape[1]
    with_dense, with_sparse = sums[:n_dense], sums[n_dense:]
    for column in range(len(gram)):
        own, own_rows = (entries[starts[column] : starts[column + 1]], rows[starts[column] : starts[column + 1]])
        if not len(own):
            continue
        for k in range(len(own)):
            value = values[own[k]]
            for i in range(np.uint64(own[k]), np.uint64(ends[own_rows[k]])):
                with_sparse[columns[i]] += value * values[i]
        for k in range(0, len(own) - 3, 4):  # four rows per load and store of the sums
            a, b, c, d = values[own[k]], values[own[k + 1]], values[own[k + 2]], values[own[k + 3]]
            ra, rb, rc, rd = own_rows[k], own_rows[k + 1], own_rows[k + 2], own_rows[k + 3]
            for j in range(n_dense):
                with_dense[j] += (a * dense[ra, j] + b * dense[rb, j]) + (c * dense[rc, j] + d * dense[rd, j])
        for k in range(len(own) // 4 * 4, len(own)):
            a, ra = values[own[k]], own_rows[k]
            for j in range(n_dense):
                with_dense[j] += a * dense[ra, j]
        for part, total in (
            (with_dense, gram[column, :n_dense]),
            (with_sparse[column:], gram[column, n_dense + column :]),
        ):
            for j in range(len(part)):
                total[j] += part[j]
                part[j] = 0


def add_sparse_products(
    counts: Csr, rare_of_gene: Host, block: Host, dense: Host, features: Host, shares: Host, smooth: Host, gram: Host
) -> None:
    """Write the last columns of `block` as `S + F @ smooth`, S having the pattern of `counts`, and let A = [S, F].

    Row r of F holds `shares[r]` at the rising `features[r]`. Adds `A.T @ dense` and the upper triangle of
    `A.T @ A`, side by side, to `gram`.
    """
    capacity = len(counts.genes) + shares.size + 1
    columns, values, ends = (
        np.empty(capacity, np.uint32),
        np.empty(capacity, np.float32),
        np.empty(len(block), np.int64),
    )
    pattern = frozen(counts.genes, np.uint32), frozen(counts.offsets), rare_of_gene.view(np.uint32)
    _split_off(*pattern, block, features, shares, smooth, columns, values, ends)
    starts, entries, rows = (
        np.zeros(len(gram) + 2, np.int64),
        np.empty(ends[-1], np.uint32),
        np.empty(ends[-1], np.uint32),
    )
    _by_column(columns, ends, starts, entries, rows)
    _add_products(columns, values, ends, starts, entries, rows, dense, np.zeros(gram.shape[1], np.float32), gram)
