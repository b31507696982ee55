"""Every public function on every kind of input, beside its peer and its floor.

The floor is the time to read the counts once and write the outputs once, at the measured bandwidth of a copy.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import click
import pandas as pd
from anndata import AnnData

from benchmarks.calls import Call, Job, all_calls
from benchmarks.inputs import INPUTS, MANY_SAMPLES, make_input
from benchmarks.measure import (
    available_backends,
    describe_host,
    host_bandwidth,
    markdown,
    measure,
    n_bytes,
    shallow_copy,
)

HEADER = ["Call", "Seconds", "Over floor", "Extra GB", "Peer seconds", "Faster by"]
SECONDS_WORTH_REPEATING = 10


class Timing(NamedTuple):
    input: str
    call: str
    seconds: float
    floor: float | None
    extra_bytes: int
    peer: float | str | None  # text if it failed

    def row(self) -> list[str]:
        over_floor = "" if self.floor is None else f"{self.seconds / self.floor:.1f}x"
        own = [self.call, f"{self.seconds:.3f}", over_floor, f"{self.extra_bytes / 1e9:.2f}"]
        if isinstance(self.peer, float):
            return [*own, f"{self.peer:.3f}", f"{self.peer / self.seconds:.1f}x"]
        return [*own, self.peer or "", ""]


def _new_bytes(result: Any, given: AnnData) -> int:
    if isinstance(result, pd.DataFrame):
        return int(result.memory_usage(index=False).sum())
    if not isinstance(result, AnnData):
        return n_bytes(result) if hasattr(result, "dtype") else 0
    new = [matrix for key, matrix in result.obsm.items() if matrix is not given.obsm.get(key)]
    return sum(map(n_bytes, new)) + (0 if result.X is given.X else n_bytes(result.X))


def _peer_seconds(peer: Job, given: AnnData) -> float:
    """The first run may compile."""
    seconds = measure(peer, given.copy, repeats=1).seconds
    return seconds if seconds > SECONDS_WORTH_REPEATING else min(seconds, measure(peer, given.copy, repeats=1).seconds)


def time_call(name: str, call: Call, bandwidth: float, with_peers: bool) -> Timing:
    given = call.given()
    fresh = partial(shallow_copy, given)
    seconds = measure(call.ours, fresh, repeats=1).seconds
    run = measure(call.ours, fresh, repeats=1 if seconds > SECONDS_WORTH_REPEATING else 3)
    seconds, outputs, extra = run.seconds, _new_bytes(run.result, given), run.extra_bytes
    del run
    floor = (n_bytes(given.X) + outputs) / bandwidth if call.reads_counts else None
    peer: float | str | None
    try:
        peer = min((_peer_seconds(one, given) for one in call.peers if with_peers), default=None)
    except (ValueError, MemoryError) as error:
        peer = f"fails: {type(error).__name__}"
    return Timing(name, call.name, seconds, floor, max(extra - outputs, 0), peer)


@click.command(help=__doc__)
@click.option("--cells", default=100_000, help="Of the plain input. The others scale with it.")
@click.option("--input", "inputs", multiple=True, type=click.Choice(list(INPUTS)), default=list(INPUTS))
@click.option("--backend", "backends", multiple=True, default=available_backends, help="By default, all that run here.")
@click.option("--only", default="", help="Only the calls whose names hold this text.")
@click.option("--peers/--no-peers", "with_peers", default=True)
def main(cells: int, inputs: list[str], backends: list[str], only: str, with_peers: bool) -> None:
    bandwidth, timings = host_bandwidth(), []
    print(f"{describe_host()}; copy bandwidth {bandwidth / 1e9:.1f} GB/s\n")

    def rows(name: str, adata: AnnData, backend: str) -> Iterator[list[str]]:
        for call in all_calls(adata, backend):
            by_sample = call.name.endswith(("batch_key", "split_by"))
            if only in call.name and (by_sample or name != MANY_SAMPLES):
                try:
                    timings.append(time_call(f"{name}, {backend}", call, bandwidth, with_peers))
                    yield timings[-1].row()
                except ValueError as error:
                    yield [call.name, f"refused: {error}", "", "", "", ""]

    for name in inputs:
        adata = make_input(name, cells)
        for backend in backends:
            n_samples = adata.obs["sample"].nunique()
            print(f"{name}, on {backend}: {adata.n_obs:,} cells in {n_samples} samples x {adata.n_vars:,} genes\n")
            markdown(HEADER, rows(name, adata, backend))
    compared = sorted((one for one in timings if isinstance(one.peer, float)), key=lambda one: one.peer / one.seconds)
    print("The least leads over a peer\n")
    markdown(["Input", *HEADER], ([one.input, *one.row()] for one in compared[:10]))


if __name__ == "__main__":
    main()
