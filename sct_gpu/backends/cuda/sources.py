"""The text that NVRTC compiles."""

from importlib.resources import files

OPTIONS = ("--std=c++17",)


def kernel_source(name: str) -> str:
    """`kernels/<name>.cu` after the shared header. CuPy's cache would not notice a change to an #include."""
    folder = files("sct_gpu.kernels")
    return "\n".join((folder / file).read_text("utf-8") for file in ("common.cuh", f"{name}.cu"))
