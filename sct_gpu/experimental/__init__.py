"""Stand-ins for `scanpy.experimental`."""

from sct_gpu.experimental import pp

__all__ = ["pp"]
