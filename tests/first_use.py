"""The README's example as a new user meets it. Run this as a script, with an empty NUMBA_CACHE_DIR.

It takes over 10,000 cells, because only then does scanpy compile its approximate search for neighbours.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import anndata

from sct_gpu.synthetic import synthetic_counts

example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text("utf-8"), re.DOTALL)[1]
if shared := os.environ.get("SCT_GPU_SHARED"):
    counts = anndata.read_h5ad(Path(shared) / "data" / "xenium_breast.h5ad")
else:
    counts = synthetic_counts(12_000, 300, depth=200)
assert counts.n_obs > 10_000

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    counts.write_h5ad("counts.h5ad")
    exec(example, names := {})
assert (names["adata"].obsp["connectivities"].getnnz(axis=1) > 0).all()
print(f"The README's example ran on {counts.n_obs:,} cells.")
