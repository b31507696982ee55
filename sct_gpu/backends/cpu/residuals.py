"""Kernels that evaluate the model: residual sums, dense residuals and corrected counts.

A row goes through short loops over scratch vectors that stay in the L1 cache. Lookups by gene stand
apart from the arithmetic, so that the arithmetic is vectorized. Numba's cache notices changes to a
kernel's own file only, so the helpers belong here.
"""

import math
from typing import Any

import numpy as np

from sct_gpu.backends.cpu.jit import helper, inlined, kernel, summing_helper
from sct_gpu.backends.cpu.vectors import add_2
from sct_gpu.backends.protocol import Host

ZERO, ONE = np.float32(0), np.float32(1)
SCRATCH_VECTORS = 4
MOST_EXPONENT = np.float32(40)
LN2, SQRT_HALF_BITS = math.log(2), int(np.sqrt(0.5).view(np.int64))
CUT_SEARCH_BLOCK = 128
TABULATED_COUNTS = 1024


@helper
def _exp(x: np.float32) -> np.float32:
    """Within 2 ulp for |x| <= 40, and cut there. Unlike the C library's, it is vectorized."""
    x = min(max(x, -MOST_EXPONENT), MOST_EXPONENT)
    halvings = np.rint(x * np.float32(1.44269504))
    r = x - halvings * np.float32(0.693359375) + halvings * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + r * (np.float32(1 / 720) + r * np.float32(1 / 5040))
    series = np.float32(1 / 2) + r * (np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series))
    return (ONE + r * (ONE + r * series)) * np.int32((np.int32(halvings) + 127) << 23).view(np.float32)


@helper
def _pearson(y: np.float32, mu: np.float32, a: np.float32, floor: np.float32) -> np.float32:
    return (y - mu) * (ONE / np.sqrt(max(mu * (ONE + a * mu), floor)))


@inlined
def _log(x: float) -> float:
    """Of a positive, normal number, to 1e-13 relative. Unlike the C library's, it is vectorized."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - SQRT_HALF_BITS) >> 52
    fraction = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (fraction - 1) / (fraction + 1)
    t = s * s
    series = 1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11 + t * (1 / 13 + t / 15)))))
    return np.int32(exponent) * LN2 + 2 * s * (1 + t * series)


@inlined
def _deviance(count: np.float32, mean: np.float32, dispersion: np.float32) -> np.float32:
    y, mu, a = np.float64(count), np.float64(mean), np.float64(dispersion)
    step = (y - mu) / (1 + a * mu)
    ratio = max(1 + a * step, 1e-300)
    damping = _log(ratio) / (ratio - 1) if ratio != 1 else 1.0  # log1p(a*step) / (a*step), also at a = 0
    half = y * _log(max(y, 1e-30) / max(mu, 1e-30)) - (1 + a * y) * step * damping
    return np.copysign(np.sqrt(np.float32(max(2 * half, 0.0))), count - mean)


@helper
def _clip(z: np.float32, limit: np.float32) -> np.float32:
    return min(max(z, -limit), limit)


@helper
def _look_up(genes: Host, table: Host, tilt: Host, depth: np.float32, pairs: Host, growth: Host) -> None:
    """Each gene's mean and dispersion, moved as one word, and the factor that takes its mean to this depth."""
    for i in range(len(genes)):
        pairs[i] = table[genes[i]]
    if len(tilt):
        for i in range(len(genes)):
            growth[i] = tilt[genes[i]]
    _grow(len(genes), len(tilt) > 0, depth, growth)


@helper
def _grow(n: int, tilted: bool, depth: np.float32, growth: Host) -> None:
    """If `tilted`, `growth` holds the tilts on entry."""
    if tilted:
        log_depth = np.log(depth)
        for i in range(n):
            growth[i] = depth * _exp(growth[i] * log_depth)
    else:
        for i in range(n):
            growth[i] = depth


@summing_helper
def _weighted_sums(weights: Host, z: Host) -> tuple[float, float]:
    linear = squared = 0.0
    for i in range(len(z)):
        term = weights[i] * z[i]
        linear += term
        squared += term * z[i]
    return linear, squared


@kernel
def zero_residual_sums(
    depths: Host,
    weights: Host,
    floor: np.float32,
    deviance: bool,
    ranking_clip: np.float32,
    output_clip: np.float32,
    scratch: Host,
    table: Host,
    tilt: Host,
    ranked: Host,
    excess: Host,
    crossed: Host,
) -> None:
    log_depths, mu, z, cut = scratch[0], scratch[1], scratch[2], scratch[3]
    for i in range(len(depths)):
        log_depths[i] = np.log(depths[i])
    for gene in range(len(table)):
        mean, a = table[gene, 0], table[gene, 1]
        if mean == 0:
            continue
        if len(tilt):
            power = tilt[gene]
            for i in range(len(depths)):
                mu[i] = mean * (depths[i] * _exp(power * log_depths[i]))
        else:
            for i in range(len(depths)):
                mu[i] = mean * depths[i]
        if deviance:
            for i in range(len(depths)):
                z[i] = _deviance(ZERO, mu[i], a)
        else:
            for i in range(len(depths)):
                z[i] = _pearson(ZERO, mu[i], a, floor)
        differ = False
        for i in range(len(depths)):
            cut[i], z[i] = max(z[i], -output_clip), max(z[i], -ranking_clip)
            differ |= cut[i] != z[i]
        linear, squared = _weighted_sums(weights[0], z)
        ranked[gene, 0], ranked[gene, 1] = linear, squared
        if differ:
            cut_linear, cut_squared = _weighted_sums(weights[0], cut)
            excess[gene, 0], excess[gene, 1] = cut_linear - linear, cut_squared - squared
        for term in range(crossed.shape[1]):
            crossed[gene, term] = _weighted_sums(weights[1 + term], cut)[0]


@helper
def _any_cut(z: Host, z0: Host, limit: np.float32) -> bool:
    found = False
    for i in range(len(z)):
        found |= max(z[i], -z0[i]) > limit
    return found


@kernel
def add_residual_sums(
    values: Host,
    genes: Host,
    offsets: Host,
    sample: Host,
    depth: Host,
    covariates: Host,
    table: Host,
    tilt: Host,
    floors: Host,
    deviance: bool,
    ranking_clips: Host,
    output_clip: np.float32,
    scratch: Host,
    pairs: Host,
    changes: Host,
    ranked: Host,
    excess: Host,
    crossed: Host,
) -> None:
    growth, z, z0, looked_up = scratch[0], scratch[1], scratch[2], pairs.view(np.float32)
    for row in range(len(sample)):
        s = sample[row]
        if s < 0:
            continue
        y, row_genes = values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]]
        floor, ranking_clip = floors[s], ranking_clips[s]
        _look_up(row_genes, table[s], tilt[s], depth[row], pairs, growth)
        if deviance:
            for i in range(len(y)):
                mu, a = looked_up[2 * i] * growth[i], looked_up[2 * i + 1]
                z[i], z0[i] = _deviance(y[i], mu, a), _deviance(ZERO, mu, a)
        else:
            for i in range(len(y)):
                mu, a = looked_up[2 * i] * growth[i], looked_up[2 * i + 1]
                z[i], z0[i] = _pearson(y[i], mu, a, floor), _pearson(ZERO, mu, a, floor)

        nearer_clip, any_cut = min(ranking_clip, output_clip), False
        for i in range(len(y)):
            r, r0 = np.float64(_clip(z[i], ranking_clip)), np.float64(max(z0[i], -ranking_clip))
            changes[2 * i], changes[2 * i + 1] = r - r0, r * r - r0 * r0
            any_cut |= max(z[i], -z0[i]) > nearer_clip
        sums = ranked[s]
        for i in range(len(y)):
            add_2(sums, 2 * row_genes[i], 1.0, changes, 2 * i)

        for start in range(0, len(y) * any_cut, CUT_SEARCH_BLOCK):
            block = slice(start, min(start + CUT_SEARCH_BLOCK, len(y)))
            if not _any_cut(z[block], z0[block], nearer_clip):
                continue
            for i in range(block.start, block.stop):
                if max(z[i], -z0[i]) > nearer_clip:
                    o, o0 = np.float64(_clip(z[i], output_clip)), np.float64(max(z0[i], -output_clip))
                    excess[s, row_genes[i], 0] += o - o0 - changes[2 * i]
                    excess[s, row_genes[i], 1] += o * o - o0 * o0 - changes[2 * i + 1]
                    changes[2 * i] = o - o0
        sums = crossed[s]
        for term in range(covariates.shape[1]):
            covariate = covariates[row, term]
            if covariate != 0:  # as most indicators of a category are
                for i in range(len(y)):
                    sums[row_genes[i], term] += covariate * changes[2 * i]


@kernel
def dense_residuals(
    values: Host,
    genes: Host,
    offsets: Host,
    sample: Host,
    depth: Host,
    covariates: Host,
    table: Host,
    tilt: Host,
    floors: Host,
    deviance: bool,
    column_of_gene: Host,
    clip: np.float32,
    centres: Host,
    gains: Host,
    effects: Host,
    scaled: bool,
    scratch: Host,
    out: Host,
) -> None:
    """`table` is samples x 2 x columns here, so that a row reads it in order."""
    width = out.shape[1]
    y, growth = scratch[0], scratch[1]  # one longer than a row: genes without a column land at the end
    for row in range(len(sample)):
        s, z = sample[row], out[row]
        if s < 0:
            for j in range(width):
                z[j] = 0
            continue
        row_values, row_genes = (values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]])
        for j in range(width):
            y[j] = 0
        for i in range(len(row_genes)):
            y[column_of_gene[row_genes[i]]] = row_values[i]
        for j in range(tilt.shape[1]):
            growth[j] = tilt[s, j]
        _grow(width, tilt.size > 0, depth[row], growth)
        if scaled:
            for j in range(width):
                growth[j] *= z[j]

        mean, a, floor, centre, gain = table[s, 0], table[s, 1], floors[s], centres[s], gains[s]
        if deviance:
            for j in range(width):
                z[j] = (_clip(_deviance(y[j], mean[j] * growth[j], a[j]), clip) - centre[j]) * gain[j]
        else:
            for j in range(width):
                z[j] = (_clip(_pearson(y[j], mean[j] * growth[j], a[j], floor), clip) - centre[j]) * gain[j]
        for term in range(covariates.shape[1]):
            covariate, effect = covariates[row, term], effects[s, term]
            if covariate != 0:
                for j in range(width):
                    z[j] -= covariate * effect[j] * gain[j]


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
            _look_up(row_genes, table[s], tilt[s], depth[row], pairs, growth)
            beyond = _correct(y, looked_up, growth, corrected, place)

            n_absent = 0
            candidates = abundant_genes[abundant_offsets[s] : abundant_offsets[s + 1]]
            if depth[row] < 1 or tilt.size > 0:
                _look_up(candidates, table[s], tilt[s], depth[row], pairs, growth)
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
