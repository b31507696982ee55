"""The formulas of docs/method.md on dense float64 matrices, with no shortcut."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, polygamma, xlogy


def means(genes, depth):
    return np.exp(genes["intercept"].to_numpy() + genes["slope"].to_numpy() * np.log10(depth)[:, None])


def pearson(y, mu, a, floor=0):
    return (y - mu) / np.sqrt(np.maximum(mu + a * mu**2, max(floor, 1e-300)))


def deviance(y, mu, a):
    theta = 1 / np.where(a > 0, a, 1)
    rest = np.where(a > 0, (y + theta) * np.log((y + theta) / (mu + theta)), y - mu)
    return np.sign(y - mu) * np.sqrt(np.maximum(2 * (xlogy(y, y / np.maximum(mu, 1e-300)) - rest), 0))


def variance_floor(y, min_cells=5):
    eligible = y[:, (y > 0).sum(axis=0) >= min_cells]
    return (np.median(eligible[eligible > 0]) / 5) ** 2


def residuals(y, genes, depth=None, floor=None):
    """Not clipped."""
    mu = means(genes, y.sum(axis=1) if depth is None else depth)
    return pearson(y, mu, 1 / genes["theta"].to_numpy(), variance_floor(y) if floor is None else floor)


def output(z, clip=None):
    clip = clip or np.sqrt(len(z) / 30)
    z = z.clip(-clip, clip)
    return z - z.mean(axis=0)


def ranking_variance(z):
    return z.clip(-np.sqrt(len(z)), np.sqrt(len(z))).var(axis=0, ddof=1)


def corrected(y, mu, mu0, a):
    """Not rounded."""
    return mu0 + (y - mu) * np.sqrt((mu0 + a * mu0**2) / np.maximum(mu + a * mu**2, 1e-300))


def assert_rounds_to(found, exact):
    """Only a value within float32's error of a half may go either way."""
    exact = np.maximum(exact, 0)
    assert (found == np.rint(found)).all()
    assert (np.abs(found - exact) <= 0.5 + 1e-6 * (1 + exact)).all()


def intercept(y, depth, a):
    return brentq(lambda b: np.sum((y - depth * np.exp(b)) / (1 + a * depth * np.exp(b))), -40, 10, xtol=1e-13)


def dispersion(y, mu):
    def slope(log_a):
        a = np.exp(log_a)
        theta, r = 1 / a, mu / (1 + a * mu)
        terms = theta * (np.log1p(a * mu) - a * r) + y / (1 + a * mu) - theta * (digamma(y + theta) - digamma(theta))
        return terms.sum() + 0.495 * a * (r**2).sum() / r.sum()

    if (np.sum(y * (y - 1) - 2 * y * mu + mu**2)) / 2 + 0.495 * (mu**2).sum() / mu.sum() < 0:
        return 0.0
    return np.exp(brentq(slope, np.log(1e-5), np.log(1e5), xtol=1e-12))


def v1_theta(y, mu, theta):
    for _ in range(9):
        theta = abs(theta)
        score = digamma(y + theta) - digamma(theta) - np.log1p(mu / theta) + (mu - y) / (mu + theta)
        information = polygamma(1, theta) - polygamma(1, y + theta) - 1 / theta + 2 / (mu + theta)
        step = score.sum() / (information - (y + theta) / (mu + theta) ** 2).sum()
        theta += step
        if abs(step) <= 1.22e-4:
            break
    return theta
