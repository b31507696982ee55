"""The kernel for corrected counts."""

import math
from typing import Any

import numpy as np

from sct_gpu.backends.cpu.formulas import ONE, ZERO, look_up
from sct_gpu.backends.cpu.jit import helper, kernel
from sct_gpu.backends.protocol import Host

TABULATED_COUNTS = 1024
_SMALL = np.arange(TABULATED_COUNTS)
STORED_COUNTS = {False: _SMALL.astype(np.float32), True: np.log1p(_SMALL).astype(np.float32)}  # by whether logged


@helper
def _correct(y: Host, looked_up: Host, growth: Host, out: Host, place: Host) -> bool:
    """`place` gets each count's place in a table of small counts. Returns whether one lies beyond it."""
    beyond, last = False, np.float32(TABULATED_COUNTS - 1)
    for i in range(len(y)):
        mean, a = looked_up[2 * i], looked_up[2 * i + 1]
        mu = mean * growth[i]
        count = np.rint(mean + (y[i] - mu) * np.sqrt((ONE + a * mean) / ((ONE + a * mu) * growth[i])))
        out[i], place[i] = count, np.int32(min(count, last) if count > ZERO else ZERO)
        beyond |= count >= last
    return beyond


@helper
def _keep_positive(genes: Host, place: Host, stored: Host, out_genes: Host, out_values: Host, at: Any) -> Any:
    """Each value is written before it is known to stay, which spares a branch that would be taken at random."""
    for i in range(len(genes)):
        gene, own = genes[i], place[i]
        out_genes[at], out_values[at] = gene, stored[own]
        at += np.uint64(own != 0)
    return at


@helper
def _first_not_below(rising: Host, wanted: int) -> int:
    low, size = 0, len(rising)
    while size > 1:
        half = size >> 1
        low += half * (rising[np.uint64(low + half - 1)] < wanted)
        size -= half
    return low + (size > 0 and rising[low] < wanted)


@kernel
def corrected_counts(
    values: Host,
    genes: Host,
    offsets: Host,
    sample: Host,
    depth: Host,
    table: Host,
    tilt: Host,
    abundant_zeros: Host,
    abundant_genes: Host,
    abundant_offsets: Host,
    logged: bool,
    stored: Host,
    scratch: Host,
    pairs: Host,
    places: Host,
    out_values: Host,
    out_genes: Host,
    out_offsets: Host,
) -> None:
    """`stored` is what is written for each small count. The outputs have a spare entry."""
    growth, corrected, lifted, looked_up = scratch[0], scratch[1], scratch[2], pairs.view(np.float32)
    place, lifted_place, seen_in, absent = places[0], places[1], places[2], places[3]
    filled = np.uint64(0)
    for row in range(len(sample)):
        s, first = sample[row], filled
        if s >= 0:
            y, row_genes = values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]]
            look_up(row_genes, table[s], tilt[s], depth[row], pairs, growth)
            beyond = _correct(y, looked_up, growth, corrected, place)

            n_absent = 0
            candidates = abundant_genes[abundant_offsets[s] : abundant_offsets[s + 1]]
            if depth[row] < 1 or tilt.size > 0:
                look_up(candidates, table[s], tilt[s], depth[row], pairs, growth)
                beyond |= _correct(abundant_zeros[: len(candidates)], looked_up, growth, lifted, lifted_place)
                for i in range(len(row_genes)):
                    seen_in[row_genes[i]] = row + 1
                for k in range(len(candidates)):
                    absent[n_absent] = k
                    n_absent += (lifted_place[k] != 0) & (seen_in[candidates[k]] != row + 1)
            done = 0
            for k in absent[:n_absent]:
                upto = _first_not_below(row_genes, candidates[k])
                filled = _keep_positive(row_genes[done:upto], place[done:], stored, out_genes, out_values, filled)
                out_genes[filled], out_values[filled], done = candidates[k], stored[lifted_place[k]], upto
                filled += np.uint64(1)
            filled = _keep_positive(row_genes[done:], place[done:], stored, out_genes, out_values, filled)

            for at in range(first, filled if beyond else first):
                if out_values[at] == stored[-1]:
                    i = _first_not_below(row_genes, out_genes[at])
                    is_stored = i < len(row_genes) and row_genes[i] == out_genes[at]
                    count = corrected[i] if is_stored else lifted[_first_not_below(candidates, out_genes[at])]
                    out_values[at] = math.log1p(np.float64(count)) if logged else count
        out_offsets[row + 1] = filled
