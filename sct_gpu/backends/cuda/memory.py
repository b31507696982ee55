"""How much memory the current device, stream and allocator can still give."""

import cupy

from sct_gpu.backends.limits import free_host_bytes


def _uses_default_pool() -> bool:
    return cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc


def _is_managed() -> bool:
    block, runtime = cupy.cuda.alloc(1), cupy.cuda.runtime
    return runtime.pointerGetAttributes(block.ptr).type == runtime.memoryTypeManaged


def _unclaimed_bytes() -> int:
    """What the default pool can still take from the driver."""
    pool, free = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()[0]
    return min(free, pool.get_limit() - pool.total_bytes()) if pool.get_limit() else free


def likely_free_bytes() -> int:
    """A figure to plan with."""
    if _uses_default_pool():
        return _unclaimed_bytes() + cupy.get_default_memory_pool().free_bytes()
    free, total = cupy.cuda.runtime.memGetInfo()
    return max(free, total // 16)  # another pool, such as RMM's, looks used from here


def max_free_bytes() -> int:
    """A figure to refuse by: more than this cannot be had."""
    if _uses_default_pool():
        return likely_free_bytes()
    total = cupy.cuda.runtime.memGetInfo()[1]
    return total + free_host_bytes() if _is_managed() else total


def obtainable_bytes(wanted: int) -> int:
    """`wanted`, or less if that cannot be had.

    The pool counts as free the rest of a block that is partly in use. It cannot give that back to the driver, nor to
    another stream than the block's own. So where the driver's memory is not enough, this tries.
    """
    while _uses_default_pool() and wanted > max(_unclaimed_bytes(), 0):
        try:
            cupy.cuda.alloc(wanted)
            break
        except MemoryError:  # the pool has now released all that it can
            wanted = max(wanted // 2, min(wanted, _unclaimed_bytes()))
    return wanted
