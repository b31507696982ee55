"""`normalize_file` writes what `pp.sctransform` would, whole or not at all."""

import errno
import signal
import subprocess
import sys

import anndata as ad
import formats
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import close, dense, normalized, same_contents, small_counts

import sct_gpu
from sct_gpu.backends.protocol import Csr
from sct_gpu.io.file_sinks import SparseInFile
from sct_gpu.io.sources import RowCompressed


def read(path):
    return ad.read_zarr(path) if path.suffix == ".zarr" else ad.read_h5ad(path)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def full(adata):
    adata.raw = adata[:, :150].copy()
    adata.layers["umi"], adata.layers["dense"] = adata.X.tocsc(), dense(adata.X) - 0.5
    adata.obsm["table"], adata.obsm["cube"] = adata.obs.copy(), np.ones((300, 2, 2))
    adata.obsp["graph"], adata.varp["links"], adata.varm["axes"] = (
        sp.eye(300, format="csr"),
        np.eye(200),
        np.ones((200, 3)),
    )
    adata.obs["note"] = pd.Categorical(["=1+1", "007", None] * 100)
    adata.uns["nested"] = {"title": "ünï", "values": np.arange(3)}
    return adata


@pytest.mark.parametrize("target", ["out.h5ad", "out.zarr"])
@pytest.mark.parametrize("source", ["in.h5ad", "in.zarr"])
@pytest.mark.parametrize(
    "options",
    [{}, {"layer": "umi", "split_by": "sample", "corrected": "counts"}, {"corrected": None, "store_residuals": False}],
    ids=lambda options: "-".join(options),
)
def test_same_as_in_memory_with_all_else_kept(full, backend, tmp_path, source, target, options, monkeypatch):
    monkeypatch.setattr("sct_gpu.io.file_sinks.STORED_CHUNK_BYTES", 20_000)
    options = options | {"n_top_genes": 60, "chunk_size": 70, "backend": backend}
    summary = sct_gpu.normalize_file(formats.write(full, tmp_path / source), tmp_path / target, n_comps=2, **options)
    result, expected = read(tmp_path / target), normalized(full, **options)
    sct_gpu.pp.pca(expected, n_comps=2, chunk_size=70, backend=backend)
    same_contents(result, expected, ignore={"obs/note"})
    assert result.obs["note"].equals(full.obs["note"])
    close(result.raw.X, full.raw.X, 0)
    assert (summary.n_cells, summary.n_genes, summary.n_variable_genes, summary.backend) == (300, 200, 60, backend)
    assert {path.name for path in tmp_path.iterdir()} == {source, target}


@pytest.mark.parametrize("second", [{"corrected": "counts"}, {"corrected": None}], ids=str)
def test_a_normalized_file_as_input(adata, tmp_path, second):
    sct_gpu.normalize_file(formats.write(adata, tmp_path / "in.h5ad"), tmp_path / "once.zarr", n_comps=2)
    sct_gpu.normalize_file(tmp_path / "once.zarr", tmp_path / "twice.h5ad", n_top_genes=60, **second)
    same_contents(read(tmp_path / "twice.h5ad"), normalized(adata, **second))


def test_offsets_pass_32_bits(tmp_path):
    class Endless:
        shape, dtype = (2**33,), np.dtype("i4")

        def __getitem__(self, entries):
            return np.arange(entries.start, entries.stop) - 2**32

    rows = RowCompressed("X", (2, 9), Endless(), Endless(), np.array([0, 2**32, 2**32 + 3])).read(slice(1, 2))
    assert (list(rows.genes), list(rows.offsets)) == ([0, 1, 2], [0, 3])
    with h5py.File(tmp_path / "out.h5", "w") as file:
        sink = SparseInFile(file, "X", (1, 9))
        sink._filled = 2**32
        sink.put_host(Csr(*rows))
        assert sink.result()["indptr"][1] == 2**32 + 3


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_overwriting(adata, tmp_path, suffix):
    source, target = formats.write(adata, tmp_path / f"in.{suffix}"), tmp_path / f"out.{suffix}"
    sct_gpu.normalize_file(source, target, n_top_genes=10)
    (link := tmp_path / f"link.{suffix}").symlink_to(source)
    (folder := tmp_path / f"folder.{suffix}").mkdir()
    (folder / "thesis.txt").touch()
    before = snapshot(tmp_path)
    for output, force, message in [
        (target, False, "--force"),
        (source, True, "would change the input"),
        (link, True, "would change the input"),
        (folder, True, "not a Zarr store"),
        (tmp_path / "out.csv", True, r"\.h5ad or \.zarr"),
        (tmp_path / "none" / "out.h5ad", True, "there is no folder"),
        (source / "inner.h5ad", True, "would change the input|there is no folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            sct_gpu.normalize_file(source, output, force=force)
    assert snapshot(tmp_path) == before
    sct_gpu.normalize_file(source, target, n_top_genes=20, force=True)
    assert read(target).obsm["X_sct"].shape == (300, 20)


STOP_MIDWAY = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
from sct_gpu.cli import main
from sct_gpu.io.file_sinks import SparseInFile
put = SparseInFile.put_host
SparseInFile.put_host = lambda *given: (put(*given), os.kill(os.getpid(), int(sys.argv[1])))
main(sys.argv[2:])
"""
FILL_DISK = """
import resource, sys
import sct_gpu
from sct_gpu.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
main(sys.argv[2:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and limits")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("cause", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, errno.ENOSPC], ids=str)
def test_a_stopped_run_leaves_everything_as_it_was(tmp_path, suffix, cause):
    source, target = formats.write(small_counts(2000), tmp_path / "in.h5ad"), tmp_path / f"out.{suffix}"
    sct_gpu.normalize_file(source, target, n_top_genes=10, backend="cpu")
    before = snapshot(tmp_path)
    script = (FILL_DISK, "500000") if cause == errno.ENOSPC else (STOP_MIDWAY, str(int(cause)))
    arguments = ["normalize", source, "-o", target, "--force", "--chunk-size", "100", "--backend", "cpu"]
    done = subprocess.run([sys.executable, "-c", *script, *arguments], capture_output=True, text=True)
    after = snapshot(tmp_path)
    if cause == signal.SIGKILL:
        after = {path: data for path, data in after.items() if ".partial" not in str(path)}
    assert done.returncode == {signal.SIGKILL: -9, signal.SIGTERM: 143}.get(cause, 1)
    assert len(done.stderr.strip().splitlines()) <= 1, done.stderr
    assert after == before
