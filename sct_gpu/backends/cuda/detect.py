"""Whether there is a GPU. One that is there but fails is an error, never a reason to use the CPU."""

from packaging.version import Version

MIN_CUPY = "14.1"
_STUB_LIBRARY, _INSUFFICIENT_DRIVER, _NO_DEVICE = 34, 35, 100  # cudaError_t
_INSTALL = "In a checkout of sct_gpu, run pip install '.[cuda13]', or '.[cuda12]' if nvidia-smi reports CUDA 12."
_OR_CPU = "To run without the GPU, pass backend='cpu'."


class GpuUnavailableError(RuntimeError):
    """The CUDA back end cannot start."""


def _require_recent(version: str) -> None:
    """CuPy is often installed apart from our extras, which ask for this too."""
    if Version(version) < Version(MIN_CUPY):
        raise GpuUnavailableError(
            f"CuPy {version} gives wrong results past 2^31 non-zeros, so sct_gpu needs {MIN_CUPY}. {_INSTALL} {_OR_CPU}"
        )


def why_no_gpu() -> str | None:
    """What is missing and how to get it, or None if there is a GPU."""
    try:
        import cupy
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed. {_INSTALL}"
        reason = " ".join(str(error).split())
        raise GpuUnavailableError(f"CuPy does not import ({reason}). {_INSTALL} {_OR_CPU}") from error

    runtime = cupy.cuda.runtime
    try:
        if runtime.getDeviceCount() > 0:
            _require_recent(cupy.__version__)
            return None
    except runtime.CUDARuntimeError as error:
        if error.status == _STUB_LIBRARY or (error.status == _INSUFFICIENT_DRIVER and runtime.driverGetVersion() == 0):
            return "there is no NVIDIA driver. Install one; in a container, pass the GPU in (--gpus all)."
        if error.status != _NO_DEVICE:
            raise GpuUnavailableError(f"CUDA does not start ({error}). {_INSTALL} {_OR_CPU}") from error
    return "the NVIDIA driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
