"""The CUDA back end: CuPy arrays, and the RawKernels in `kernels/`."""
