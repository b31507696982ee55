"""All that a fit learns, and its stored form. docs/formats.md describes the record."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from sct_gpu.backends.protocol import Genes, Host
from sct_gpu.io.record import FORMAT_VERSION
from sct_gpu.model.covariates import Covariate
from sct_gpu.model.options import FitOptions
from sct_gpu.model.stored_tables import StoredTables, stored_form
from sct_gpu.model.tables import gene_parameters

_LABELS = "gene_names", "gene_ids", "former_names"
_ARRAYS = "n_cells", "median_depth", "floor", "effects", "mean_effects", "rank", "n_votes", "fit_cells"


def short_hash(*parts: Host | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()[:12]


def _without_empty_arrays(entry: Any) -> Any:
    """None takes their place, because early anndata 0.12 cannot read them lazily."""
    if isinstance(entry, Mapping):
        return {key: _without_empty_arrays(value) for key, value in entry.items()}
    return None if isinstance(entry, np.ndarray) and not entry.size else entry


def _id_of_version_1(model: Mapping[str, Any]) -> str:
    tables = (model["tables"][name] for name in ("theta", "intercept", "center", "gain"))
    return short_hash(*tables, model["effects"], model["mean_effects"], model["rank"])


@dataclass(frozen=True, eq=False)
class Fitted:
    options: FitOptions
    backend: str
    gene_names: "pd.Index[str] | None"  # None after a fit on a bare matrix
    gene_ids: "pd.Index[str] | None"
    former_names: "pd.Index[str] | None"  # those at the fit, if genes were renamed since
    samples: list[str]  # one empty label without split_by
    covariates: list[Covariate]
    clip: float
    tables: Mapping[str, Host]  # each samples x genes
    n_cells: Host  # per sample, as the next two
    median_depth: Host
    floor: Host
    effects: Host  # samples x terms x genes, on the residuals; no terms unless regress_with="linear"
    mean_effects: Host  # samples x (1 + terms) x genes, on ln mu; none unless regress_with="negbinom"
    rank: Host  # per gene, as the next
    n_votes: Host
    fit_cells: Host
    id: str  # tells models apart

    @property
    def n_genes(self) -> int:
        return len(self.rank)

    @property
    def names(self) -> "pd.Index[str]":
        return pd.RangeIndex(self.n_genes).astype(str) if self.gene_names is None else self.gene_names

    @property
    def variable_genes(self) -> Host:
        """In matrix order."""
        return np.flatnonzero(np.isfinite(self.rank))

    @property
    def target_depth(self) -> float:
        return float(self.median_depth.min())

    def pooled(self, name: str) -> Host:
        """A table's mean over the samples, weighted by their cells."""
        return np.einsum("s,sg->g", self.n_cells / self.n_cells.sum(), self.tables[name])

    def at_depth(self, unit_depth: float) -> Genes:
        parameters = self.tables["intercept"], self.tables["slope"], self.tables["theta"]
        return gene_parameters(*parameters, self.floor, unit_depth, self.options.residual_type == "deviance")

    def to_record(self) -> dict[str, Any]:
        """Only what AnnData can write, and no user's label as a key."""
        model = {
            "id": self.id,
            **{key: None if (names := getattr(self, key)) is None else names.to_numpy(object) for key in _LABELS},
            "samples": np.array(self.samples, object),
            "covariates": {str(i): covariate.to_record() for i, covariate in enumerate(self.covariates)},
            "clip": self.clip,
            **stored_form(self.tables),
            **{name: getattr(self, name) for name in _ARRAYS},
        }
        params = self.options.as_dict()
        return {
            "format_version": FORMAT_VERSION,
            "backend": self.backend,
            "params": params,
            "model": _without_empty_arrays(model),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Of any format version. `anndata.concat` drops empty entries, and those that differ between its inputs."""
        model = record["model"]
        params = {k: v.item() if isinstance(v, np.generic) else v for k, v in record["params"].items()}
        options = FitOptions.pick({"n_top_genes": None, "fit_cells": None, "fit_genes": None} | params)
        labels: dict[str, Any] = {
            key: None if model.get(key) is None else pd.Index(list(model[key])) for key in _LABELS
        }
        n_covariates, shape = len(options.vars_to_regress or ()), (len(model["samples"]), len(model["rank"]))
        no_terms = np.empty((shape[0], 0, shape[1]), np.float32)
        if_empty: dict[str, Host] = {"effects": no_terms, "mean_effects": no_terms, "fit_cells": np.empty(0, np.int64)}
        return cls(
            options=options,
            backend=record.get("backend", "cpu"),
            samples=list(model["samples"]),
            covariates=[Covariate.from_record(model["covariates"][str(i)]) for i in range(n_covariates)],
            clip=float(model["clip"]),
            tables=StoredTables(model["tables"], model.get("patterns", {}), shape),
            id=_id_of_version_1(model) if record["format_version"] == 1 else model["id"],
            **labels,
            **{name: if_empty[name] if model[name] is None else model[name] for name in _ARRAYS},
        )
