"""Run each as `python -m benchmarks.NAME --help`. They need Linux and the `test` extra."""
