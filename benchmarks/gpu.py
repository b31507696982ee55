"""All that a machine with a GPU should check, in 8 minutes: the benchmark, the tests and compute-sanitizer.

Writes gpu.json and gpu.md, the table for docs/performance.md. Exits with 1 if a check failed or did not run.
"""

import importlib.util
import json
import shutil
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import cupy
from anndata import AnnData

import sct_gpu
from benchmarks import peers
from benchmarks.measure import describe_host, markdown, measure, n_bytes, shallow_copy
from sct_gpu.backends import select_backend
from sct_gpu.backends.cuda import launchers
from sct_gpu.backends.threads import count_threads
from sct_gpu.synthetic import synthetic_counts

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "gpu", "-p", "no:cacheprovider"]
EACH_KERNEL = ["tests/test_kernels.py", "-k", "256"]
SECONDS_IN_ALL = 460  # with start-up, under 8 minutes


def check(command: list[str], seconds: float) -> str:
    if shutil.which(command[0]) is None:
        return f"not run: {command[0]} is not on PATH"
    try:
        done = subprocess.run(command, cwd=ROOT, timeout=seconds, capture_output=True, text=True)
    except subprocess.TimeoutExpired:
        return f"not finished in {seconds:.0f} s"
    print(done.stdout[-3000:], done.stderr[-3000:])
    return "passed" if done.returncode == 0 else "FAILED"


def checks(tests: str, deadline: float) -> Iterator[tuple[str, str]]:
    """Each may take a share of the time that is left."""
    parallel = [*PYTEST, tests, "-n", str(min(8, count_threads(None)))]
    yield "tests", check(parallel, 0.6 * (deadline - time.monotonic()))
    # Without CuPy's pool each array has its own allocation, whose bounds memcheck knows.
    unpooled = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
    for tool, share in (("memcheck", 0.5), ("racecheck", 1)):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", unpooled]
        command, seconds = [*sanitizer, *PYTEST[3:], *EACH_KERNEL], share * (deadline - time.monotonic())
        yield tool, "not run: emulated" if is_emulated() else check(command, seconds)


def is_emulated() -> bool:
    return hasattr(cupy, "EMULATED")


def finished(call: Callable[..., Any]) -> Callable[..., Any]:
    def call_and_wait(*arguments: Any) -> Any:
        result = call(*arguments)
        cupy.cuda.Device().synchronize()
        return result

    return call_and_wait


@contextmanager
def kernel_totals() -> Iterator[dict[str, list[float]]]:
    """Each kernel's seconds, and the bytes of the arrays that it is given."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    launch = launchers._per_block

    def timed(file: str, name: str, n_blocks: int, *arguments: Any) -> None:
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        finished(launch)(file, name, n_blocks, *arguments)
        totals[name][0] += time.perf_counter() - start
        arrays = [one for one in arguments if isinstance(one, cupy.ndarray)]
        totals[name][1] += (
            sum(one.nbytes for one in arrays) - (name == "add_histogram") * arrays[-2].nbytes
        )  # its keys are sparse

    with mock.patch.object(launchers, "_per_block", timed):
        yield totals


def benchmark(n_cells: int, n_genes: int, depth: float) -> dict[str, Any]:
    def seconds(call: Callable[..., Any], adata: AnnData, repeats: int = 2) -> float:
        cupy.get_default_memory_pool().free_all_blocks()
        return measure(finished(call), partial(shallow_copy, adata), repeats).seconds

    resident = synthetic_counts(n_cells, n_genes, depth=depth, device=True)
    host, n_top = AnnData(resident.X.get()), min(3000, n_genes // 4)
    normalize = partial(sct_gpu.pp.sctransform, n_top_genes=n_top, backend="cuda")
    copy_rate = 2 * resident.X.data.nbytes / measure(finished(resident.X.data.copy)).seconds
    times = {
        "default call, on the device": seconds(normalize, resident, 3),
        "default call, from and to the host": seconds(normalize, host),
        "default call, CPU back end": seconds(partial(normalize, backend="cpu"), host),
        "gene selection": seconds(partial(sct_gpu.experimental.pp.highly_variable_genes, n_top_genes=n_top), resident),
        "gene selection, dense CuPy": seconds(lambda adata: peers.dense_variances(cupy, adata.X), resident),
    }
    if importlib.util.find_spec("rapids_singlecell"):
        import rapids_singlecell

        select = partial(rapids_singlecell.pp.highly_variable_genes, flavor="pearson_residuals", n_top_genes=n_top)
        times["gene selection, rapids-singlecell"] = seconds(select, resident)
    with kernel_totals() as totals:
        normalize(normalized := shallow_copy(resident))
    times["PCA, on the device"] = seconds(sct_gpu.pp.pca, normalized)
    kernels = {name: {"seconds": spent, "GB/s": size / spent / 1e9} for name, (spent, size) in totals.items()}
    sizes = {"cells": n_cells, "genes": n_genes, "non-zeros": resident.X.nnz, "input bytes": n_bytes(resident.X)}
    return sizes | {"copy GB/s": copy_rate / 1e9, "seconds": times, "kernels": kernels}


def tables(report: dict[str, Any]) -> str:
    runs = report["runs"]
    sizes = [f"{run['cells']:,} cells ({run['non-zeros']:.1e} non-zeros)" for run in runs]

    def rate(run: dict[str, Any], name: str) -> str:
        own = run["kernels"][name]
        return f"{1000 * own['seconds']:.1f} ms, {own['GB/s']:.0f} GB/s, {own['GB/s'] / run['copy GB/s']:.0%} of a copy"

    first = runs[0] if runs else {"seconds": (), "kernels": ()}
    times = ([name, *(f"{run['seconds'][name]:.3f}" for run in runs)] for name in first["seconds"])
    rates = ([name, *(rate(run, name) for run in runs)] for name in first["kernels"])
    parts = [
        (["Check", "Outcome"], report["checks"].items()),
        (["Seconds", *sizes], times),
        (["Kernel", *sizes], rates),
    ]
    return "\n\n".join([f"{report['device']}; {report['host']}", *(markdown(*part, echo=False) for part in parts)])


@click.command(help=__doc__)
@click.option("--cells", type=int, multiple=True, default=(3000, 100_000, 1_000_000))
@click.option("--genes", default=30_000)
@click.option("--depth", default=3700.0, help="The default gives about 2,000 non-zeros a cell.")
@click.option("--tests", default="tests", help="The folder or file of tests to run.")
@click.option("--out", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(cells: list[int], genes: int, depth: float, tests: str, out: Path) -> None:
    deadline, device = time.monotonic() + SECONDS_IN_ALL, select_backend("cuda", None).device_name()
    report: dict[str, Any] = {"device": device, "host": describe_host(), "checks": {}, "runs": []}

    def save() -> None:
        """After each step, so that a run that is cut short leaves something."""
        (out / "gpu.json").write_text(json.dumps(report, indent=1))
        (out / "gpu.md").write_text(tables(report) + "\n")

    for n_cells in cells:
        try:
            report["runs"].append(benchmark(n_cells, genes, depth))
        except Exception as error:  # the tests may then show why
            traceback.print_exc()
            report["checks"][f"{n_cells:,} cells"] = f"FAILED: {type(error).__name__}"
        save()
    cupy.get_default_memory_pool().free_all_blocks()
    for name, outcome in checks(tests, deadline):
        report["checks"][name] = outcome
        save()
    print((out / "gpu.md").read_text())
    sys.exit(any(outcome not in ("passed", "not run: emulated") for outcome in report["checks"].values()))


if __name__ == "__main__":
    main()
