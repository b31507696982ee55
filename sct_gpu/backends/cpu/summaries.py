"""Kernels that check rows and sum them per gene.

Indices come in unsigned and loops run over slices from zero: Numba then omits its test for negative indices.
"""

import numpy as np

from sct_gpu.backends.cpu.jit import helper, kernel, summing_helper
from sct_gpu.backends.cpu.vectors import add_32
from sct_gpu.backends.protocol import MAX_COUNT, Flaw, Host

_BAD_INDEX, _UNORDERED, _BAD_VALUE, _FRACTIONAL = (int(flaw) for flaw in Flaw)


@summing_helper
def _total(values: Host) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@helper
def _value_flaws(values: Host) -> int:
    in_range = whole = True
    for i in range(len(values)):
        value = values[i]
        in_range &= (value >= np.float32(0)) & (value <= np.float32(MAX_COUNT))
        whole &= value == np.floor(value)
    return (0 if in_range else _BAD_VALUE) | (0 if whole else _FRACTIONAL)


@helper
def _index_flaws(genes: Host, n_genes: int) -> int:
    in_range, rising, limit = genes[0] < n_genes, True, np.uint32(n_genes)
    following = genes[1:]
    for i in range(len(following)):
        in_range &= following[i] < limit
        rising &= genes[i] < following[i]
    return (0 if in_range else _BAD_INDEX) | (0 if rising else _UNORDERED)


@kernel
def scan(values: Host, genes: Host, offsets: Host, n_genes: int, totals: Host) -> int:
    flaws = 0
    for row in range(len(totals)):
        start, stop = offsets[row], offsets[row + 1]
        if stop > start:
            flaws |= _value_flaws(values[start:stop]) | _index_flaws(genes[start:stop], n_genes)
        totals[row] = _total(values[start:stop])
    return flaws


@summing_helper
def _weighted_totals(values: Host, genes: Host, weights: Host) -> tuple[float, float]:
    total = detected = 0.0
    for i in range(len(values)):
        total += weights[genes[i]] * values[i]
        detected += weights[genes[i]] * (values[i] > 0)
    return total, detected


@kernel
def row_sums(values: Host, genes: Host, offsets: Host, weights: Host, sums: Host) -> None:
    for row in range(len(sums)):
        start, stop = offsets[row], offsets[row + 1]
        sums[row, 0], sums[row, 1] = _weighted_totals(values[start:stop], genes[start:stop], weights)


@kernel
def add_histogram(values: Host, genes: Host, offsets: Host, sample: Host, histogram: Host, keys: Host) -> int:
    _, width, n_genes = histogram.shape
    limit = np.float32(width)
    n_keys = 0
    for row in range(len(sample)):
        if sample[row] < 0:
            continue
        table = histogram[sample[row]]
        row_values, row_genes = (values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]])
        for i in range(len(row_values)):
            value = row_values[i]
            if value < limit:
                table[np.uint32(np.int32(value)), row_genes[i]] += 1
            else:
                keys[n_keys] = (sample[row] * n_genes + row_genes[i]) << 32 | np.float32(value).view(np.int32)
                n_keys += 1
    return n_keys


@kernel
def add_depth_moments(
    values: Host,
    genes: Host,
    offsets: Host,
    sample: Host,
    position: Host,
    slot: Host,
    moments: Host,
    chebyshev: Host,
    picked: Host,
) -> None:
    order = len(chebyshev)
    for row in range(len(sample)):
        if sample[row] < 0:
            continue
        sums, slots = moments[sample[row]], slot[sample[row]]
        chebyshev[0], chebyshev[1] = 1.0, position[row]
        for k in range(2, order):
            chebyshev[k] = 2.0 * position[row] * chebyshev[k - 1] - chebyshev[k - 2]
        for k in range(order):
            sums[-1, k] += chebyshev[k]

        row_values, row_genes = (values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]])
        n_picked = 0
        for i in range(len(row_genes)):  # without a branch, which would be taken at random
            picked[n_picked] = i
            n_picked += slots[row_genes[i]] >= 0
        for j in range(n_picked):
            value, first = row_values[picked[j]], slots[row_genes[picked[j]]] * order
            for block in range(0, order, 32):
                add_32(sums, first + block, value, chebyshev, block)
