"""The model's formulas, as the kernels share them.

A row goes through short loops over scratch vectors that stay in the L1 cache. Lookups by gene stand apart from the
arithmetic, so that the arithmetic is vectorized.
"""

import math

import numpy as np

from sct_gpu.backends.cpu.jit import helper, inlined
from sct_gpu.backends.protocol import Host

ZERO, ONE = np.float32(0), np.float32(1)
MOST_EXPONENT = np.float32(40)
LN2, SQRT_HALF_BITS = math.log(2), int(np.sqrt(0.5).view(np.int64))


@helper
def exp(x: np.float32) -> np.float32:
    """Within 2 ulp for |x| <= 40, and cut there. Unlike the C library's, it is vectorized."""
    x = min(max(x, -MOST_EXPONENT), MOST_EXPONENT)
    halvings = np.rint(x * np.float32(1.44269504))
    r = x - halvings * np.float32(0.693359375) + halvings * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + r * (np.float32(1 / 720) + r * np.float32(1 / 5040))
    series = np.float32(1 / 2) + r * (np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series))
    return (ONE + r * (ONE + r * series)) * np.int32((np.int32(halvings) + 127) << 23).view(np.float32)


@helper
def pearson_residual(y: np.float32, mu: np.float32, a: np.float32, floor: np.float32) -> np.float32:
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
def deviance_residual(count: np.float32, mean: np.float32, dispersion: np.float32) -> np.float32:
    y, mu, a = np.float64(count), np.float64(mean), np.float64(dispersion)
    step = (y - mu) / (1 + a * mu)
    ratio = max(1 + a * step, 1e-300)
    damping = _log(ratio) / (ratio - 1) if ratio != 1 else 1.0  # log1p(a*step) / (a*step), also at a = 0
    half = y * _log(max(y, 1e-30) / max(mu, 1e-30)) - (1 + a * y) * step * damping
    return np.copysign(np.sqrt(np.float32(max(2 * half, 0.0))), count - mean)


@helper
def clipped(z: np.float32, limit: np.float32) -> np.float32:
    return min(max(z, -limit), limit)


@helper
def look_up(genes: Host, table: Host, tilt: Host, depth: np.float32, pairs: Host, growth: Host) -> None:
    """Each gene's mean and dispersion, moved as one word, and the factor that takes its mean to this depth."""
    for i in range(len(genes)):
        pairs[i] = table[genes[i]]
    if len(tilt):
        for i in range(len(genes)):
            growth[i] = tilt[genes[i]]
    grow(len(genes), len(tilt) > 0, depth, growth)


@helper
def grow(n: int, tilted: bool, depth: np.float32, growth: Host) -> None:
    """If `tilted`, `growth` holds the tilts on entry."""
    if tilted:
        log_depth = np.log(depth)
        for i in range(n):
            growth[i] = depth * exp(growth[i] * log_depth)
    else:
        for i in range(n):
            growth[i] = depth
