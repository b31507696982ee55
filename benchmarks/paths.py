"""Every public function, and the default call on unusual input, beside its peer and its floor."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import scanpy as sc
from anndata import AnnData

import sct_gpu
from benchmarks import peers
from benchmarks.measure import (
    describe_host,
    host_bandwidth,
    markdown,
    measure,
    measure_command,
    measure_python,
    n_bytes,
    shallow_copy,
)
from sct_gpu import experimental, pp, tl
from sct_gpu.synthetic import synthetic_counts

HEADER = ["Path", "Seconds", "Over default", "Over floor", "Extra GB", "Peer seconds", "Faster by"]
SCANPY_SCRIPT = """
import sys, anndata
from benchmarks.peers import scanpy_pearson
scanpy_pearson(anndata.read_h5ad(sys.argv[1])).write_h5ad(sys.argv[2])
"""


class Case(NamedTuple):
    name: str
    ours: Callable[[AnnData], Any]
    peer: Callable[[AnnData], Any] | None = None


def _log_normalize(adata: AnnData) -> None:
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)


def _seurat_genes(adata: AnnData) -> None:
    _log_normalize(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)


def options(run: dict[str, str]) -> Iterator[Case]:
    for name, chosen in {
        "default": {},
        "three linear covariates": {"vars_to_regress": ["x", "y", "z"]},
        "v1": {"flavor": "v1"},
        "no draw": {"fit_cells": None, "fit_genes": None},
        "split_by, 50 samples": {"split_by": "fifty"},
        "batch_key, 50 samples": {"batch_key": "fifty"},
        "offset": {"flavor": "offset"},
        "deviance residuals": {"residual_type": "deviance"},
    }.items():
        yield Case(name, partial(pp.sctransform, **chosen, **run))
    yield Case("fit", partial(sct_gpu.fit, **run))


def functions(run: dict[str, str]) -> Iterator[Case]:
    pearson = {"n_top_genes": 3000}
    ours, theirs = experimental.pp.highly_variable_genes, sc.experimental.pp.highly_variable_genes
    yield Case("experimental highly_variable_genes", partial(ours, **pearson), partial(theirs, **pearson))
    genes = partial(pp.highly_variable_genes, n_top_genes=2000, **run)
    yield Case(
        "seurat_v3 genes", partial(genes, flavor="seurat_v3"), partial(sc.pp.highly_variable_genes, flavor="seurat_v3")
    )
    yield Case("seurat genes", genes, _seurat_genes)
    yield Case("dispersion genes", partial(genes, flavor="dispersion"))
    yield Case("deviance genes", partial(genes, flavor="deviance"))
    scanpy_qc = partial(sc.pp.calculate_qc_metrics, qc_vars=["mt"], percent_top=None, inplace=True)
    yield Case("qc_metrics", partial(pp.qc_metrics, qc_vars="mt", **run), scanpy_qc)
    yield Case("flag_outliers", partial(pp.flag_outliers, metrics=["x", "y"]))
    yield Case("log_normalize", partial(pp.log_normalize, **run), _log_normalize)
    yield Case("thin", partial(tl.thin, depth=1000, **run), partial(sc.pp.downsample_counts, counts_per_cell=1000))
    yield Case("poisson_test", partial(tl.poisson_test, **run))
    yield Case("overdispersion", partial(tl.overdispersion, **run))


def after_normalizing(model: sct_gpu.SCTModel, run: dict[str, str]) -> Iterator[Case]:
    for solver in ("covariance_eigh", "randomized"):

        def scanpy_pca(adata: AnnData, solver: str = solver) -> None:
            sc.pp.pca(AnnData(adata.obsm["X_sct"]), svd_solver=solver)

        yield Case(f"pca (peer: {solver})", partial(pp.pca, **run), scanpy_pca)
    yield Case("model.residuals", partial(model.residuals, **run))
    yield Case("model.corrected_counts", partial(model.corrected_counts, **run))
    yield Case("residuals_df, 10 genes", partial(sct_gpu.get.residuals_df, genes=range(10), **run))
    yield Case("simulate, 5,000 cells", lambda adata: tl.simulate(model, depths=adata.obs["sct_depth"][:5000]))


def on_variable_genes() -> Iterator[Case]:
    for name in ("normalize_pearson_residuals", "normalize_pearson_residuals_pca", "recipe_pearson_residuals"):
        yield Case(f"{name}, 3,000 genes", getattr(experimental.pp, name), getattr(sc.experimental.pp, name))


def unusual_inputs(n_cells: int) -> Iterator[tuple[str, AnnData, dict[str, Any]]]:
    yield "500 cells", synthetic_counts(500, seed=1), {}
    yield f"300 genes, {10 * n_cells:,} cells", synthetic_counts(10 * n_cells, 300, depth=150, seed=2), {}
    yield f"{n_cells // 50:,} deep cells", synthetic_counts(n_cells // 50, depth=180_000, seed=3), {}
    some = max(n_cells // 5, 100)
    yield f"60,000 genes, {some:,} cells", synthetic_counts(some, 60_000, seed=4), {}
    adata = synthetic_counts(some, seed=5)
    for name, convert in (
        ("CSC", adata.X.tocsc),
        ("dense", adata.X.toarray),
        ("float64", partial(adata.X.astype, "f8")),
    ):
        yield f"{name}, {some:,} cells", AnnData(convert()), {}
    yield f"unsorted indices, {some:,} cells", AnnData(adata.X[:, ::-1]), {}
    adata.obs["x"] = np.random.default_rng(0).normal(size=some)
    yield f"negbinom covariate, {some:,} cells", adata, {"vars_to_regress": "x", "regress_with": "negbinom"}
    adata, n_samples = synthetic_counts(n_cells, seed=6), max(n_cells // 200, 2)
    adata.obs["sample"] = np.arange(n_cells) % n_samples
    for option in ("split_by", "batch_key"):
        yield f"{option}, {n_samples} samples", adata, {option: "sample"}


def _new_bytes(result: Any, given: AnnData) -> int:
    if not isinstance(result, AnnData):
        return n_bytes(result) if hasattr(result, "dtype") else 0
    new = [matrix for key, matrix in result.obsm.items() if matrix is not given.obsm.get(key)]
    return sum(map(n_bytes, new)) + (0 if result.X is given.X else n_bytes(result.X))


class Timer:
    """The floor reads the input once and writes the outputs once."""

    def __init__(self, only: str, with_peers: bool) -> None:
        self._bandwidth, self._only, self._with_peers, self._default = host_bandwidth(), only, with_peers, np.nan
        print(f"{describe_host()}; copy bandwidth {self._bandwidth / 1e9:.1f} GB/s\n")

    def rows(self, adata: AnnData, cases: Iterator[Case], beside_default: bool = False) -> Iterator[list[object]]:
        for case in (case for case in cases if self._only in case.name):
            run = measure(case.ours, partial(shallow_copy, adata), repeats=1)
            run = (
                run
                if run.seconds > 15
                else measure(case.ours, partial(shallow_copy, adata), repeats=2 + (run.seconds < 2))
            )
            seconds, outputs = run.seconds, _new_bytes(run.result, adata)
            self._default = seconds if case.name == "default" else self._default
            floor, extra = (n_bytes(adata.X) + outputs) / self._bandwidth, max(run.extra_bytes - outputs, 0) / 1e9
            row = [
                case.name,
                f"{seconds:.3f}",
                f"{seconds / self._default:.1f}x" * beside_default,
                f"{seconds / floor:.1f}x",
                f"{extra:.2f}",
            ]
            del run
            if case.peer is None or not self._with_peers:
                yield [*row, "", ""]
                continue
            peer = measure(case.peer, adata.copy, repeats=1).seconds
            peer = peer if peer > 12 else min(peer, measure(case.peer, adata.copy, repeats=1).seconds)  # now compiled
            yield [*row, f"{peer:.2f}", f"{peer / seconds:.1f}x"]


def commands(n_cells: int, backend: str) -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder) / "in.h5ad", Path(folder) / "out.h5ad"
        for size, compression in ((500, None), (n_cells // 5, "gzip")):
            synthetic_counts(size, seed=7).write_h5ad(source, compression=compression)
            run = measure_command("normalize", source, "-o", target, "--force", "--backend", backend)
            peer = measure_python(SCANPY_SCRIPT, source, target).seconds
            yield [
                f"normalize, {size:,} cells, {compression or 'plain'}",
                f"{run.seconds:.2f}",
                f"{peer:.2f}",
                f"{peer / run.seconds:.1f}x",
            ]
    for name in ("demo", "check"):
        yield [name, f"{measure_command(name).seconds:.2f}", "", ""]


@click.command(help=__doc__)
@click.option("--cells", default=100_000)
@click.option("--backend", default="auto")
@click.option("--part", "parts", multiple=True, type=click.Choice(["options", "functions", "inputs", "commands"]))
@click.option("--only", default="", help="Only the paths whose names hold this text.")
@click.option("--peers/--no-peers", "with_peers", default=True)
def main(cells: int, backend: str, parts: list[str], only: str, with_peers: bool) -> None:
    run, timer, parts = (
        {"backend": backend},
        Timer(only, with_peers),
        parts or ["options", "functions", "inputs", "commands"],
    )
    if {"options", "functions"} & set(parts):
        adata = synthetic_counts(cells)
        adata.obs[["x", "y", "z"]] = np.random.default_rng(0).normal(size=(cells, 3))
        adata.obs["fifty"], adata.var["mt"] = np.arange(cells) % 50, np.arange(adata.n_vars) < 13
    if "options" in parts:
        markdown(HEADER, timer.rows(adata, options(run), beside_default=True))
    if "functions" in parts:
        markdown(HEADER, timer.rows(adata, functions(run)))
        pp.sctransform(adata, corrected=None, **run)
        markdown(HEADER, timer.rows(adata, after_normalizing(sct_gpu.SCTModel.from_anndata(adata), run)))
        adata = AnnData(adata.X[:, adata.var["highly_variable"].to_numpy()])
        markdown(HEADER, timer.rows(adata, on_variable_genes()))
    if "inputs" in parts:
        cases = (
            (adata, Case(name, partial(pp.sctransform, **chosen, **run), None if chosen else peers.scanpy_pearson))
            for name, adata, chosen in unusual_inputs(cells)
        )
        markdown(HEADER, (row for adata, case in cases for row in timer.rows(adata, iter([case]))))
    if "commands" in parts:
        markdown(["Command, in a new process", "Seconds", "scanpy script", "Faster by"], commands(cells, backend))


if __name__ == "__main__":
    main()
