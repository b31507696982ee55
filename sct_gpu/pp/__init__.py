"""Functions that annotate an AnnData."""

from sct_gpu.pp._log_normalize import log_normalize
from sct_gpu.pp._pca import pca
from sct_gpu.pp._qc import flag_outliers, qc_metrics
from sct_gpu.pp._sctransform import sctransform
from sct_gpu.pp._variable_genes import highly_variable_genes

__all__ = ["flag_outliers", "highly_variable_genes", "log_normalize", "pca", "qc_metrics", "sctransform"]
