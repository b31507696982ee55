"""`uns["sct"]`: the record that a normalization leaves in an AnnData."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from anndata import AnnData

from sct_gpu.io.dataset import Dataset

Annotated: TypeAlias = AnnData | Dataset

KEY = "sct"
DEPTH = "sct_depth"
RESIDUALS = "X_sct"
COUNTS_LAYER = "counts"
OUTPUT_LAYER = "sct"
RAW = "raw"
FORMAT_VERSION = 1

APART = (
    "Objects that were normalized apart and then concatenated share no model: "
    "run sct_gpu.pp.sctransform once on the joined raw counts, with split_by= for a model per sample."
)


def check_version(record: Mapping[str, Any], name: str) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade sct_gpu."
        )


def find_record(adata: Annotated) -> Mapping[str, Any] | None:
    """None unless the record is whole and can describe all of these cells."""
    record = adata.uns.get(KEY)
    if not isinstance(record, Mapping) or "format_version" not in record:
        return None
    check_version(record, f"uns[{KEY!r}]")
    whole = {"genes", "params", "model", "storage"} <= record.keys() and "rank" in record["model"]
    whole = whole and "center" in record["model"].get("tables", ())
    return record if whole and adata.n_obs <= record["storage"].get("n_cells", -1) else None


def require_record(adata: Annotated) -> Mapping[str, Any]:
    record = find_record(adata)
    if record is None or DEPTH not in adata.obs:
        raise ValueError(
            f"This object has no record of a normalization of all its cells (uns[{KEY!r}] and obs[{DEPTH!r}]). "
            f"Run sct_gpu.pp.sctransform first. {APART}"
        )
    return record


def counts_layer(adata: Annotated) -> str | None:
    """Where a normalization left the raw counts; None for X."""
    record = find_record(adata)
    layer = None if record is None else record["storage"]["counts_layer"]
    if record is None or layer is None or layer in adata.layers or (layer == RAW and adata.raw is not None):
        return layer
    if record["storage"]["output"] == "X" and record["params"]["corrected"] == "counts":
        raise ValueError(
            f"X holds corrected counts, and the raw counts in layer {layer!r} are gone. "
            f"If X holds raw counts again, delete uns[{KEY!r}]."
        )
    return None
