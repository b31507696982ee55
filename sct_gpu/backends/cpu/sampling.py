"""The sequential part of the gene draw. Both back ends run it on the host."""

import numpy as np

from sct_gpu.backends.cpu.jit import helper, kernel
from sct_gpu.backends.protocol import Host


@helper
def _sift_down(weights: Host, order: Host, top: int, size: int) -> None:
    node, sinking = top, order[top]
    while 2 * node + 1 < size:
        left = 2 * node + 1
        child = left + (weights[order[min(left + 1, size - 1)]] < weights[order[left]])
        if weights[order[child]] >= weights[sinking]:
            break
        order[node], node = order[child], child
    order[node] = sinking


@kernel
def heap_sort(weights: Host, order: Host) -> None:
    """Williams's heapsort of the positions in `order`, by falling weight."""
    for node in range(len(order) // 2 - 1, -1, -1):
        _sift_down(weights, order, node, len(order))
    for size in range(len(order) - 1, 0, -1):
        order[0], order[size] = order[size], order[0]
        _sift_down(weights, order, np.int64(0), size)


@kernel
def pick_weighted(units: Host, tree: Host, uniforms: Host, picks: Host) -> None:
    """Without replacement. `tree` is a Fenwick tree of `units`, whose last node covers them all."""
    for i in range(len(picks)):
        target, pick, step = max(np.ceil(uniforms[i] * tree[-1]), 1.0), 0, (len(tree) - 1) // 2
        while step:
            if tree[pick + step] < target:
                pick += step
                target -= tree[pick]
            step //= 2
        picks[i], node = pick, pick + 1
        while node < len(tree):
            tree[node] -= units[pick]
            node += node & -node
