"""Where a call finds the raw counts and puts the corrected ones, so that a second call acts like a first."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sct_gpu.engine.opening import open_stream
from sct_gpu.engine.stream import Stream
from sct_gpu.engine.sums import row_totals
from sct_gpu.io.changes import REMOVED, Changes
from sct_gpu.io.inputs import counts_in
from sct_gpu.io.record import COUNTS_LAYER, OUTPUT_LAYER, Annotated, counts_layer, find_record
from sct_gpu.pp._spot_check import x_holds_counts, x_holds_our_output
from sct_gpu.settings import Settings


@dataclass(frozen=True)
class Placement:
    source: str | None  # the layer to read; None for X
    named: str | None  # the layer that the user named
    output: str | None  # "X", the output layer, or None
    earlier_output: str | None
    x_replaced: bool  # X is not the raw counts, because an earlier call moved them
    restore_x: bool  # and they go back now
    moved: bool  # the counts layer exists only because of such a move, and the user has not named it

    @classmethod
    def plan(cls, adata: Annotated, layer: str | None, corrected: str | None, settings: Settings) -> "Placement":
        output = None if corrected is None else "X" if layer is None and not adata.isbacked else OUTPUT_LAYER
        earlier = {} if (record := find_record(adata)) is None else record["storage"]
        if layer == OUTPUT_LAYER and OUTPUT_LAYER in (output, earlier.get("output")):
            raise ValueError(f"Layer {layer!r} is where corrected counts go. Keep the raw counts under another name.")
        replaced = ours = False
        if earlier.get("x_replaced") and COUNTS_LAYER in adata.layers:
            ours = not adata.isbacked and earlier["output"] == "X" and x_holds_our_output(adata, settings)
            replaced = ours or adata.isbacked or not x_holds_counts(adata, settings)
        elif earlier and layer is None:
            counts_layer(adata)  # refuses corrected counts whose raw ones are gone
        source = COUNTS_LAYER if layer is None and replaced else layer
        moved = bool(earlier["moved"]) and layer != COUNTS_LAYER if replaced else COUNTS_LAYER not in adata.layers
        return cls(source, layer, output, earlier.get("output"), replaced, ours and output != "X", moved)

    def require_free_layer(self, adata: Annotated, stream: Stream, settings: Settings) -> None:
        """Equal matrices are told by each cell's total under random weights, whatever their layout."""
        if self.output != "X" or self.x_replaced or COUNTS_LAYER not in adata.layers:
            return
        weights = np.random.default_rng(0).integers(1, 1 << 20, stream.shape[1])
        if settings.round_counts:
            stream = open_stream(
                counts_in(adata, None).source, replace(settings, round_counts=False, fractions="allow")
            )
        own = row_totals(stream, weights)
        try:
            layer = counts_in(adata, COUNTS_LAYER).source
            other = row_totals(open_stream(layer, replace(settings, round_counts=False, fractions="allow")), weights)
        except ValueError:
            other = np.full(len(own), np.nan)
        if not np.allclose(own, other, rtol=1e-13, atol=0):
            raise ValueError(
                f"The raw counts in X would move to layers[{COUNTS_LAYER!r}], which already holds something else. "
                f"If that layer has the raw counts, pass layer={COUNTS_LAYER!r}; otherwise rename it."
            )

    def changes(self, adata: Annotated, corrected: Any, logged: bool) -> tuple[Changes, dict[str, Any]]:
        """The changes to X and the layers, and the part of the record that describes them."""
        changes: Changes = {}
        counts = self.source
        if self.earlier_output == OUTPUT_LAYER:
            changes["layers", OUTPUT_LAYER] = REMOVED
        if self.restore_x:
            raw = adata.layers[COUNTS_LAYER]
            changes["X", None] = raw if self.moved or not hasattr(raw, "copy") else raw.copy()
            changes["uns", "log1p"] = REMOVED
            if self.moved:
                changes["layers", COUNTS_LAYER] = REMOVED
            counts = self.named
        if self.output == "X":
            if COUNTS_LAYER not in adata.layers:
                changes["layers", COUNTS_LAYER] = adata.X
            changes["X", None], counts = corrected, COUNTS_LAYER
            changes["uns", "log1p"] = {"base": None} if logged else REMOVED
        elif self.output is not None:
            changes["layers", self.output] = corrected
        x_replaced = self.output == "X" or (self.x_replaced and not self.restore_x)
        return changes, {"counts_layer": counts, "output": self.output, "x_replaced": x_replaced, "moved": self.moved}
