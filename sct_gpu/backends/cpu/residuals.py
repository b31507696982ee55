"""Kernels for residual sums and dense residuals."""

import numpy as np

from sct_gpu.backends.cpu.formulas import ZERO, clipped, deviance_residual, exp, grow, look_up, pearson_residual
from sct_gpu.backends.cpu.jit import helper, kernel, summing_helper
from sct_gpu.backends.cpu.vectors import add_2
from sct_gpu.backends.protocol import Host

CUT_SEARCH_BLOCK = 128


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
                mu[i] = mean * (depths[i] * exp(power * log_depths[i]))
        else:
            for i in range(len(depths)):
                mu[i] = mean * depths[i]
        if deviance:
            for i in range(len(depths)):
                z[i] = deviance_residual(ZERO, mu[i], a)
        else:
            for i in range(len(depths)):
                z[i] = pearson_residual(ZERO, mu[i], a, floor)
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
        look_up(row_genes, table[s], tilt[s], depth[row], pairs, growth)
        if deviance:
            for i in range(len(y)):
                mu, a = looked_up[2 * i] * growth[i], looked_up[2 * i + 1]
                z[i], z0[i] = deviance_residual(y[i], mu, a), deviance_residual(ZERO, mu, a)
        else:
            for i in range(len(y)):
                mu, a = looked_up[2 * i] * growth[i], looked_up[2 * i + 1]
                z[i], z0[i] = pearson_residual(y[i], mu, a, floor), pearson_residual(ZERO, mu, a, floor)

        nearer_clip, any_cut = min(ranking_clip, output_clip), False
        for i in range(len(y)):
            r, r0 = np.float64(clipped(z[i], ranking_clip)), np.float64(max(z0[i], -ranking_clip))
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
                    o, o0 = np.float64(clipped(z[i], output_clip)), np.float64(max(z0[i], -output_clip))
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
        grow(width, tilt.size > 0, depth[row], growth)
        if scaled:
            for j in range(width):
                growth[j] *= z[j]

        mean, a, floor, centre, gain = table[s, 0], table[s, 1], floors[s], centres[s], gains[s]
        if deviance:
            for j in range(width):
                z[j] = (clipped(deviance_residual(y[j], mean[j] * growth[j], a[j]), clip) - centre[j]) * gain[j]
        else:
            for j in range(width):
                z[j] = (clipped(pearson_residual(y[j], mean[j] * growth[j], a[j], floor), clip) - centre[j]) * gain[j]
        for term in range(covariates.shape[1]):
            covariate, effect = covariates[row, term], effects[s, term]
            if covariate != 0:
                for j in range(width):
                    z[j] -= covariate * effect[j] * gain[j]
