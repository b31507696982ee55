"""Whether a stored output is still what the stored model gives, judged by a few cells."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from sct_gpu.backends.protocol import Backend, Host
from sct_gpu.engine.chunks import Chunk
from sct_gpu.engine.opening import open_stream
from sct_gpu.engine.outputs import SparseOutput
from sct_gpu.engine.stream import Stream
from sct_gpu.engine.sums import row_totals
from sct_gpu.io.inputs import counts_in, raw_counts
from sct_gpu.io.record import DEPTH, KEY, Annotated
from sct_gpu.model.fitted import Fitted
from sct_gpu.model.matching import match_genes
from sct_gpu.model.transform import corrected_output, place_cells
from sct_gpu.settings import Settings

N_CELLS = 16


def some_rows(n_cells: int) -> Host:
    return np.unique(np.linspace(0, n_cells - 1, N_CELLS).astype(np.int64))


def _some_of_x(adata: Annotated, settings: Settings) -> Stream:
    return open_stream(counts_in(adata, None).source, replace(settings, progress=False)).only(some_rows(adata.n_obs))


def _output_totals(output: SparseOutput, backend: Backend, chunks: Iterable[Chunk]) -> list[Host]:
    compute = output.prepare(backend)
    return [backend.download(backend.scan(compute(chunk))[0]) for chunk in chunks]


def x_holds_counts(adata: Annotated, settings: Settings) -> bool:
    try:
        row_totals(_some_of_x(adata, replace(settings, round_counts=False)))
    except ValueError:
        return False
    return True


def x_holds_our_output(adata: Annotated, settings: Settings) -> bool:
    record, rows = adata.uns[KEY], some_rows(adata.n_obs)
    fitted, params = Fitted.from_record(record), record["params"]
    try:
        found = row_totals(_some_of_x(adata, replace(settings, round_counts=False, fractions="allow")))
        counts = raw_counts(adata, None)
        match = match_genes(fitted, counts.var, counts.source.shape[1])
        stream = open_stream(counts.source, replace(settings, round_counts=fitted.options.round_counts, progress=False))
        population = place_cells(stream.only(rows), match, adata.obs.iloc[rows], DEPTH, covariates=False)
        output = corrected_output(match, population, float(params["target_depth"]), params["corrected"] == "log1p")
    except ValueError:  # such as negative values after scaling, or columns of obs that are gone
        return False
    expected = np.concatenate(stream.only(rows).sum("check", partial(_output_totals, output)))
    # The other back end may round a count the other way.
    return bool(np.mean(np.isclose(found, expected, rtol=1e-5)) > 0.8)
