"""The cells and genes that the raw estimates are made on, drawn from the same random stream as Seurat's."""

from collections.abc import Iterator

import numpy as np

from sct_gpu.backends.protocol import Host

GRID = 512
EXPECTED_GENES = 2000


def uniforms(seed: int) -> Iterator[float]:
    """What R's default generator gives after `set.seed(seed)`."""
    state, states = seed % 2**32, []
    for _ in range(51 + 624):
        state = (69069 * state + 1) % 2**32
        states.append(state)
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(states[51:], np.uint32), "pos": 624}}
    while True:
        yield from (twister.random_raw(4096) / 2**32).tolist()


def draw_cells(stream: Iterator[float], n_cells: int, size: int) -> Host:
    """Positions without replacement, in the order drawn."""
    if n_cells <= size:
        return np.arange(n_cells)
    moved: dict[int, int] = {}  # the pool, where it differs from 0, 1, 2, ...
    drawn = []
    for left in range(n_cells, n_cells - size, -1):
        bits, pick = (left - 1).bit_length(), left
        while pick >= left:
            pick = 0
            for _ in range(bits // 16 + 1):
                pick = pick << 16 | int(65536 * next(stream))
            pick &= (1 << bits) - 1
        drawn.append(moved.get(pick, pick))
        moved[pick] = moved.get(left - 1, left - 1)
    return np.array(drawn)


def robust_spread(x: Host, iqr_per_sd: float) -> float:
    lower, upper = np.quantile(x, [0.25, 0.75])
    return float(min(x.std(ddof=1), (upper - lower) / iqr_per_sd))


def inverse_density(x: Host) -> Host:
    """One over a binned Gaussian density estimate, at each value."""
    x = x.round(10)  # so that values which are equal but for rounding get equal weights
    if np.ptp(x) == 0:
        return np.ones(len(x))
    bandwidth = 1.06 * (robust_spread(x, 1.34) or x.std(ddof=1)) * len(x) ** -0.2
    grid, step = np.linspace(x.min() - 7 * bandwidth, x.max() + 7 * bandwidth, GRID, retstep=True)
    share, below = np.modf((x - grid[0]) / step)
    below = below.astype(np.int64)
    mass = np.bincount(below, 1 - share, GRID + 1) + np.bincount(below + 1, share, GRID + 1)
    bell = np.exp(-0.5 * (np.arange(1 - GRID, GRID) * step / bandwidth) ** 2)
    density = np.convolve(mass[:GRID], bell, "valid")
    inner = np.linspace(x.min() - 3 * bandwidth, x.max() + 3 * bandwidth, GRID)
    return 1 / np.maximum(np.interp(x, inner, np.interp(inner, grid, density)), 1e-12)


def draw_weighted(stream: Iterator[float], weights: Host, size: int) -> Host:
    """Positions without replacement, in the order drawn.

    Rare genes often have equal weights, and their order decides which is drawn. After a heapsort, over 90%
    of the drawn genes are Seurat's; after a stable sort, as few as 62%.
    """
    from sct_gpu.backends.cpu.per_gene import heap_sort, pick_weighted

    order, picks = np.arange(len(weights)), np.empty(size, np.int64)
    heap_sort(weights, order)
    # Whole numbers leave no residue behind when a weight is taken out.
    units = np.ceil(weights[order] * (2.0**52 / weights.sum()))
    nodes, before = np.arange((1 << len(units).bit_length()) + 1), np.concatenate([[0], np.cumsum(units)])
    tree = before.take(nodes, mode="clip") - before.take(nodes & (nodes - 1), mode="clip")
    pick_weighted(units, tree, np.fromiter(stream, np.float64, size), picks)
    return order[picks]


def inclusion_chances(weights: Host) -> Host:
    """About each gene's chance of being among Seurat's 2,000."""
    if len(weights) <= EXPECTED_GENES:
        return np.ones(len(weights))
    ordered, rate = np.sort(weights), 0.0  # sorted, so that the order of the genes cannot matter
    for _ in range(100):  # the expected number is concave in the rate, so Newton rises to the root
        missed = np.exp(-rate * ordered)
        step = (EXPECTED_GENES - (1 - missed).sum()) / (ordered * missed).sum()
        rate += step
        if step < 1e-12 * rate:
            break
    return -np.expm1(-rate * weights)
