"""The whole job, for an object in memory and for a file alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from sct_gpu.backends.protocol import Host
from sct_gpu.engine.opening import open_stream
from sct_gpu.engine.outputs import Output, with_row_lengths
from sct_gpu.engine.stream import Stream
from sct_gpu.io.changes import REMOVED, Changes, apply_changes
from sct_gpu.io.inputs import Counts, aligned, columns_in, counts_in, table_of
from sct_gpu.io.record import DEPTH, KEY, RESIDUALS, Annotated, find_record
from sct_gpu.messages import stage
from sct_gpu.model.annotations import gene_mask
from sct_gpu.model.fitted import Fitted
from sct_gpu.model.fitting import Fit, fit_stream
from sct_gpu.model.matching import FINGERPRINT, GeneMatch, match_genes
from sct_gpu.model.options import FitOptions
from sct_gpu.model.sct_model import fitted_of
from sct_gpu.model.transform import corrected_output, place_cells, report_missing, residual_output
from sct_gpu.pp._placement import Placement
from sct_gpu.settings import Settings, check_choice, check_positive

Corrected = Literal["log1p", "counts"] | None
PARAMETERS = "theta", "intercept", "slope", "gmean"

Produce = Callable[[Stream, Sequence[str], Sequence[Output]], list[Any]]
"""Computes outputs, given their paths within an AnnData."""


@dataclass(frozen=True)
class Request:
    options: FitOptions
    settings: Settings
    layer: str | None
    corrected: Corrected
    target_depth: float | None
    store_residuals: bool
    model: Fitted | None

    @classmethod
    def pick(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of `sctransform`."""
        options, corrected, target_depth = (
            FitOptions.pick(arguments),
            arguments["corrected"],
            arguments["target_depth"],
        )
        check_choice("corrected", corrected, ("log1p", "counts", None))
        if target_depth is not None:
            check_positive("target_depth", target_depth)
            if corrected is None:
                raise ValueError("target_depth applies to corrected counts, and corrected=None turns them off.")
        model = None if arguments["model"] is None else fitted_of(arguments["model"])
        if model is not None:
            if settled := [name for name in options.changed() if name not in ("depth_key", "round_counts")]:
                raise ValueError(f"The model has already settled {', '.join(settled)}. Leave them out, or fit anew.")
            rounding = options.round_counts or model.options.round_counts
            options = replace(
                model.options, depth_key=options.depth_key or model.options.depth_key, round_counts=rounding
            )
        run = {name: arguments[name] for name in ("backend", "n_jobs", "chunk_size", "progress")}
        settings = Settings(**run, round_counts=options.round_counts)
        return cls(options, settings, arguments["layer"], corrected, target_depth, arguments["store_residuals"], model)


def in_memory(stream: Stream, _paths: Sequence[str], outputs: Sequence[Output]) -> list[Any]:
    return stream.collect("outputs", outputs)


def _fit_or_apply(
    stream: Stream, counts: Counts, request: Request, options: FitOptions, measure_corrected: bool = False
) -> Fit:
    if request.model is None:
        return fit_stream(stream, counts.obs, counts.var, options, measure_corrected)
    match = match_genes(request.model, counts.var, stream.shape[1])
    report_missing(match, options.depth_key is not None)
    population = place_cells(stream, match, counts.obs, options.depth_key)
    population.warn_of_empty()
    return Fit(replace(request.model, options=options), population)


def _gene_changes(match: GeneMatch) -> Changes:
    fitted, genes = match.fitted, match.model_gene
    is_same = np.array_equal(genes, np.arange(fitted.n_genes))

    def by_column(values: Host, absent: Any = np.nan) -> Host:
        """Genes last. Tables of many samples are shared with the model, read-only, rather than copied."""
        if not is_same or values.ndim == 1:
            return np.where(genes >= 0, values[..., genes], absent)
        shared = values.view()
        shared.flags.writeable = False
        return shared

    split, options = fitted.options.split_by is not None, fitted.options
    changes: Changes = {
        ("var", "highly_variable"): np.isfinite(by_column(fitted.rank)),
        ("var", "highly_variable_rank"): by_column(fitted.rank),
        ("var", FINGERPRINT): by_column(fitted.pooled("residual_variance")),
        ("var", "highly_variable_nbatches"): by_column(fitted.n_votes, 0) if split or options.batch_key else REMOVED,
    }
    for name in PARAMETERS:
        table = fitted.tables[name]
        changes["var", f"sct_{name}"] = REMOVED if split else by_column(table[0])
        changes["varm", f"sct_{name}"] = by_column(table).T if split else REMOVED
    return changes


def _stale_pca(adata: Annotated) -> Changes:
    if find_record(adata) is None or adata.uns.get("pca", {}).get("params", {}).get("obsm") != RESIDUALS:
        return {}
    return dict.fromkeys([("obsm", "X_pca"), ("varm", "PCs"), ("uns", "pca")], REMOVED)


def normalize(adata: Annotated, request: Request, produce: Produce = in_memory) -> None:
    """Changes `adata` only once everything has been computed."""
    options, settings, var = request.options, request.settings, table_of(adata.var)
    placement = Placement.plan(adata, request.layer, request.corrected, settings)
    counts = counts_in(adata, placement.source)
    n_columns = min(options.n_top_genes or len(var), len(var))
    stream = open_stream(counts.source, settings, options.block_width(counts.source.shape[1]))
    if produce is in_memory:
        stream.require_room(4 * n_columns * request.store_residuals, placement.output is not None)
    placement.require_free_layer(adata, stream, settings)

    if (column := columns_in(var, counts)) is None:
        held = placement.output is not None and produce is in_memory and not stream.is_lazy
        measure_corrected = held and request.target_depth is None
        fitted, population, corrected_lengths = _fit_or_apply(stream, counts, request, options, measure_corrected)
    else:  # all of raw's genes make the depths and the fit, and var's genes get outputs
        mask = (column >= 0) & gene_mask(options.mask_var, var, len(var))[column]
        fitted, population, corrected_lengths = _fit_or_apply(
            stream, counts, request, options if request.model else replace(options, mask_var=mask)
        )
        stream = open_stream(aligned(counts, var).source, settings, options.block_width(len(var)))

    match, logged = match_genes(fitted, var, len(var)), request.corrected == "log1p"
    columns = match.variable_columns()
    outputs: dict[str, Output] = {}
    with stage("outputs"):
        if request.store_residuals:
            outputs[f"obsm/{RESIDUALS}"] = residual_output(match, population, columns)
        corrected_path = "X" if placement.output == "X" else f"layers/{placement.output}"
        if placement.output is not None:
            corrected = corrected_output(match, population, request.target_depth, logged)
            outputs[corrected_path] = (
                corrected if corrected_lengths is None else with_row_lengths(corrected, corrected_lengths)
            )
    results = dict(zip(outputs, produce(stream, list(outputs), list(outputs.values())) if outputs else (), strict=True))

    with stage("annotation"):
        changes, storage = placement.changes(adata, results.get(corrected_path), logged)
        record = fitted.to_record()
        record["genes"], record["backend"] = var.index.to_numpy(object)[columns], stream.backend.name
        record["storage"] = storage | {"n_cells": adata.n_obs, "columns": match.model_gene[columns]}
        record["params"] |= {
            "layer": request.layer,
            "corrected": request.corrected,
            "target_depth": float(request.target_depth or fitted.target_depth),
            "store_residuals": request.store_residuals,
        }
        changes |= _gene_changes(match) | _stale_pca(adata)
        changes["obsm", RESIDUALS] = results.get(f"obsm/{RESIDUALS}", REMOVED)
        changes["obs", DEPTH], changes["uns", KEY] = population.depth, record
        apply_changes(adata, changes)
