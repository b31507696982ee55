"""Kernels for the methods that SCTransform is compared with."""

import math

import numpy as np

from sct_gpu.backends.cpu.jit import helper, kernel
from sct_gpu.backends.protocol import Host

SMALL_COUNTS = 16  # most entries are below this, so each row takes their logarithms once
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@helper
def _binomial_term(count: float, scale: float) -> float:
    share = count * scale
    own = count * math.log(share) if count > 0 else 0.0
    return own + ((1 / scale - count) * math.log1p(-share) if share < 1 else 0.0)


@kernel
def add_gene_sums(
    values: Host, genes: Host, offsets: Host, sample: Host, scale: Host, binomial: bool, small: Host, sums: Host
) -> None:
    for row in range(len(sample)):
        if sample[row] < 0:
            continue
        y, row_genes = values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]]
        own, factor = sums[sample[row]].reshape(-1), scale[row]
        for count in range(len(small) * binomial):
            small[count] = _binomial_term(float(count), factor)
        for i in range(len(y)):
            count, at = np.float64(y[i]), np.uint64(3) * row_genes[i]
            second = (count * factor) ** 2
            if binomial:
                second = small[np.uint32(np.int32(count))] if count < len(small) else _binomial_term(count, factor)
            own[at] += count * factor
            own[at + np.uint64(1)] += second
            own[at + np.uint64(2)] += count > 0


@kernel
def log_scaled(values: Host, offsets: Host, scale: Host, small: Host, out: Host) -> None:
    for row in range(len(scale)):
        y, logs = values[offsets[row] : offsets[row + 1]], out[offsets[row] : offsets[row + 1]]
        for count in range(len(small)):
            small[count] = math.log1p(count * scale[row])
        for i in range(len(y)):
            whole = np.int32(min(y[i], np.float32(len(small) - 1)))
            logs[i] = small[np.uint32(whole)] if whole == y[i] else math.log1p(y[i] * scale[row])


@helper
def _mix(state: np.uint64) -> np.uint64:
    """The output function of SplitMix64."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def thinned(values: Host, genes: Host, offsets: Host, keys: Host, chance: Host, out: Host) -> None:
    for row in range(len(keys)):
        limit = np.uint64(chance[row] * 2.0**53)
        for i in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            state, kept = _mix(keys[row] + GOLDEN * genes[i]), 0
            for _ in range(np.int64(values[i])):
                state += GOLDEN
                kept += _mix(state) >> np.uint64(11) < limit
            out[i] = kept
