"""CUDA C sources, installed as `sct_gpu.kernels` and compiled by NVRTC on first use."""
