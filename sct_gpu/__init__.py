"""SCTransform normalization of single-cell RNA-seq counts, on NVIDIA GPUs and on the CPU."""

from sct_gpu import get, pp
from sct_gpu.io.files import Files
from sct_gpu.model.fit import fit
from sct_gpu.model.sct_model import SCTModel
from sct_gpu.streaming import normalize_file

__version__ = "0.1.0"
__all__ = ["Files", "SCTModel", "fit", "get", "normalize_file", "pp"]
