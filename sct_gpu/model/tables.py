"""A model's parameters in the form that kernels take."""

import numpy as np

from sct_gpu.backends.protocol import Genes, Host
from sct_gpu.model.estimate import LN10, inverse

LEAST_VARIANCE = 1e-30  # so that a gene with no counts gets 0 rather than 0 / 0


def gene_parameters(
    intercept: Host, slope: Host, theta: Host, floor: Host, unit_depth: float, deviance: bool = False
) -> Genes:
    """From samples x genes arrays. Stating means at a typical depth keeps them well inside float32."""
    table = np.empty((*intercept.shape, 2), np.float32)
    table[..., 0], table[..., 1] = np.exp(intercept + slope * np.log10(unit_depth)), inverse(theta)
    tilt = slope / LN10 - 1 if (slope != LN10).any() else slope[:, :0]
    return Genes(table, tilt.astype(np.float32), np.maximum(floor, LEAST_VARIANCE).astype(np.float32), deviance)


def take_genes(genes: Genes, positions: Host) -> Genes:
    """Position -1 gives a gene whose mean is 0."""
    table = genes.table.take(positions, axis=1)
    table[:, positions < 0] = 0
    tilt = genes.tilt.take(positions, axis=1) * (positions >= 0) if genes.tilt.size else genes.tilt
    return genes._replace(table=table, tilt=tilt)


def take_samples(genes: Genes, samples: Host | list[int]) -> Genes:
    return Genes(genes.table[samples], genes.tilt[samples], genes.floor[samples], genes.deviance)
