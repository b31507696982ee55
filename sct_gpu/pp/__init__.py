"""Functions that annotate an AnnData."""

from sct_gpu.pp._pca import pca
from sct_gpu.pp._sctransform import sctransform

__all__ = ["pca", "sctransform"]
