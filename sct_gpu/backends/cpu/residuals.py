"""Kernels that evaluate the model: residual sums, dense residuals and corrected counts.

A row goes through short loops over scratch vectors that stay in the L1 cache. Lookups by gene stand
apart from the arithmetic, so that the arithmetic is vectorized. Numba's cache notices changes to a
kernel's own file only, so the helpers belong here.
"""

import math

import numpy as np

from sct_gpu.backends.cpu.jit import helper, kernel, summing_helper
from sct_gpu.backends.protocol import Host

ZERO, ONE = np.float32(0), np.float32(1)
SCRATCH_VECTORS = 6
MOST_EXPONENT = np.float32(40)
LOG1P = np.log1p(np.arange(1024)).astype(np.float32)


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


@helper
def _deviance(count: np.float32, mean: np.float32, dispersion: np.float32) -> np.float32:
    y, mu, a = np.float64(count), np.float64(mean), np.float64(dispersion)
    half = y * math.log(y / max(mu, 1e-30)) if y > 0 else 0.0
    half -= (y + 1 / a) * math.log1p(a * (y - mu) / (1 + a * mu)) if a > 0 else y - mu
    return np.float32(math.copysign(math.sqrt(max(2 * half, 0.0)), y - mu))


@helper
def _clip(z: np.float32, limit: np.float32) -> np.float32:
    return min(max(z, -limit), limit)


@helper
def _look_up(
    genes: Host, table: Host, tilt: Host, depth: np.float32, mean: Host, a: Host, growth: Host
) -> None:
    """Each gene's parameters, and the factor that takes its mean to this depth."""
    for i in range(len(genes)):
        mean[i], a[i] = table[genes[i], 0], table[genes[i], 1]
    if len(tilt):
        for i in range(len(genes)):
            growth[i] = tilt[genes[i]]
    _grow(len(genes), len(tilt) > 0, growth, depth, growth)


@helper
def _grow(n: int, tilted: bool, tilt: Host, depth: np.float32, growth: Host) -> None:
    if tilted:
        for i in range(n):
            growth[i] = tilt[i]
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
    changes: Host,
    ranked: Host,
    excess: Host,
    crossed: Host,
) -> None:
    mean, a, growth, z, z0 = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    linear, squared = changes[0], changes[1]
    for row in range(len(sample)):
        s = sample[row]
        if s < 0:
            continue
        y, row_genes = values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]]
        floor, ranking_clip = floors[s], ranking_clips[s]
        _look_up(row_genes, table[s], tilt[s], depth[row], mean, a, growth)
        if deviance:
            for i in range(len(y)):
                mu = mean[i] * growth[i]
                z[i], z0[i] = _deviance(y[i], mu, a[i]), _deviance(ZERO, mu, a[i])
        else:
            for i in range(len(y)):
                mu = mean[i] * growth[i]
                z[i], z0[i] = _pearson(y[i], mu, a[i], floor), _pearson(ZERO, mu, a[i], floor)

        nearer_clip, any_cut = min(ranking_clip, output_clip), False
        for i in range(len(y)):
            r, r0 = np.float64(_clip(z[i], ranking_clip)), np.float64(max(z0[i], -ranking_clip))
            linear[i], squared[i] = r - r0, r * r - r0 * r0
            any_cut |= max(z[i], -z0[i]) > nearer_clip
        sums = ranked[s]
        for i in range(len(y)):
            gene, change, square_change = row_genes[i], linear[i], squared[i]
            sums[gene, 0] += change
            sums[gene, 1] += square_change

        if any_cut:
            for i in range(len(y)):
                if max(z[i], -z0[i]) > nearer_clip:
                    o, o0 = np.float64(_clip(z[i], output_clip)), np.float64(max(z0[i], -output_clip))
                    excess[s, row_genes[i], 0] += o - o0 - linear[i]
                    excess[s, row_genes[i], 1] += o * o - o0 * o0 - squared[i]
                    linear[i] = o - o0
        sums = crossed[s]
        for term in range(covariates.shape[1]):
            covariate = covariates[row, term]
            if covariate != 0:  # as most indicators of a category are
                for i in range(len(y)):
                    sums[row_genes[i], term] += covariate * linear[i]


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
        row_values, row_genes = (
            values[offsets[row] : offsets[row + 1]],
            genes[offsets[row] : offsets[row + 1]],
        )
        for j in range(width):
            y[j] = 0
        for i in range(len(row_genes)):
            y[column_of_gene[row_genes[i]]] = row_values[i]
        _grow(width, tilt.size > 0, tilt[s], depth[row], growth)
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
def _correct(y: Host, mean: Host, a: Host, growth: Host, out: Host) -> None:
    for i in range(len(y)):
        mu = mean[i] * growth[i]
        stretch = np.sqrt((ONE + a[i] * mean[i]) / ((ONE + a[i] * mu) * growth[i]))
        out[i] = np.rint(mean[i] + (y[i] - mu) * stretch)


@helper
def _take_logs(counts: Host) -> None:
    for i in range(len(counts)):
        count = counts[i]
        if count < len(LOG1P):
            counts[i] = LOG1P[np.uint32(np.int32(count))]
        else:
            counts[i] = math.log1p(np.float64(count))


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
    scratch: Host,
    lifted_genes: Host,
    out_values: Host,
    out_genes: Host,
    out_offsets: Host,
) -> None:
    """The outputs have one spare entry, because each value is written before it is known to stay."""
    mean, a, growth, corrected, lifted = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    filled = np.uint64(0)
    for row in range(len(sample)):
        s, first = sample[row], filled
        if s >= 0:
            n_lifted = 0
            if depth[row] < 1 or tilt.size > 0:
                candidates = abundant_genes[abundant_offsets[s] : abundant_offsets[s + 1]]
                _look_up(candidates, table[s], tilt[s], depth[row], mean, a, growth)
                _correct(abundant_zeros[: len(candidates)], mean, a, growth, lifted)
                for i in range(len(candidates)):
                    value = lifted[i]
                    lifted_genes[n_lifted], lifted[n_lifted] = candidates[i], value
                    n_lifted += value > 0
            lifted_genes[n_lifted] = table.shape[1]

            y, row_genes = values[offsets[row] : offsets[row + 1]], genes[offsets[row] : offsets[row + 1]]
            _look_up(row_genes, table[s], tilt[s], depth[row], mean, a, growth)
            _correct(y, mean, a, growth, corrected)
            k, next_lifted = 0, lifted_genes[0]
            for i in range(len(y)):
                gene, value = row_genes[i], corrected[i]
                while next_lifted <= gene:
                    out_genes[filled], out_values[filled] = next_lifted, lifted[k]
                    filled += np.uint64(next_lifted != gene)
                    k += 1
                    next_lifted = lifted_genes[k]
                out_genes[filled], out_values[filled] = gene, value
                filled += np.uint64(value > 0)
            for rest in range(k, n_lifted):
                out_genes[filled], out_values[filled] = lifted_genes[rest], lifted[rest]
                filled += np.uint64(1)
            if logged:
                _take_logs(out_values[first:filled])
        out_offsets[row + 1] = filled
