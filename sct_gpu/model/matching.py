"""Which of a model's genes each column of some counts is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sct_gpu.backends.protocol import Host
from sct_gpu.messages import some_of
from sct_gpu.model.fitted import Fitted

FINGERPRINT = "residual_variances"
"""A column of `var` that travels with each gene, and so tells apart genes that share a name."""

_MAKE_UNIQUE = "Make the names unique before fitting, with adata.var_names_make_unique()."


@dataclass(frozen=True)
class GeneMatch:
    fitted: Fitted
    names: "pd.Index[str]"  # of the columns
    model_gene: Host  # per column; -1 if the model lacks it or the name is ambiguous
    ambiguous: Host  # per column

    @property
    def missing(self) -> Host:
        """A mask of the model's genes that the counts lack."""
        lacking = np.ones(self.fitted.n_genes, bool)
        lacking[self.model_gene[self.model_gene >= 0]] = False
        return lacking & ~self.fitted.names.isin(self.names[self.ambiguous]) if lacking.any() else lacking

    def require_clear(self, model_genes: Host | slice = slice(None)) -> None:
        if self.ambiguous.any():
            unclear = self.names[self.ambiguous].intersection(self.fitted.names[model_genes])
            if len(unclear):
                raise ValueError(
                    f"Several genes are named {some_of(unclear)}, so they cannot be matched. {_MAKE_UNIQUE}"
                )

    def columns_of(self, model_genes: Host) -> Host:
        """-1 for a gene that the counts lack."""
        self.require_clear(model_genes)
        column = np.full(self.fitted.n_genes + 1, -1)
        column[self.model_gene] = np.arange(len(self.model_gene))
        return column[model_genes]

    def variable_columns(self) -> Host:
        """The columns of the variable genes that are there, rising."""
        columns = self.columns_of(self.fitted.variable_genes)
        if not (columns >= 0).any():
            raise ValueError("The counts hold none of the model's variable genes.")
        return np.sort(columns[columns >= 0])

    def requested_columns(self, genes: Any) -> Host:
        """For names, positions among the model's genes, or a mask of them. None means the variable genes."""
        if genes is None:
            return self.variable_columns()
        wanted = model_positions(self.fitted, genes)
        columns = self.columns_of(wanted)
        if (columns < 0).any():
            raise ValueError(f"The counts lack {some_of(self.fitted.names[wanted[columns < 0]])}.")
        return columns


def model_positions(fitted: Fitted, genes: Any) -> Host:
    genes, n = np.atleast_1d(np.asarray(genes)), fitted.n_genes
    if genes.dtype == bool and genes.shape == (n,):
        genes = np.flatnonzero(genes)
    if genes.ndim != 1 or not len(genes) or genes.dtype.kind in "bf":
        raise ValueError(f"genes must be one or more names or positions, or a mask of the model's {n:,} genes.")
    if genes.dtype.kind in "iu":
        if not 0 <= genes.min() <= genes.max() < n:
            raise ValueError(f"genes holds positions outside 0 to {n - 1:,}.")
        positions = genes.astype(np.intp)
    else:
        names = fitted.names
        if len(shared := names[names.duplicated()].intersection(pd.Index(genes))):
            raise ValueError(f"Several genes are named {some_of(shared)}. Ask for them by position.")
        positions, unknown = names.get_indexer_non_unique(pd.Index(genes))
        if len(unknown):
            raise ValueError(f"The model has no gene named {some_of(genes[unknown])}.")
    if len(np.unique(positions)) < len(positions):
        raise ValueError("genes names a gene more than once.")
    return positions


def _keys(names: "pd.Index[str]", fingerprint: Host, repeated: "pd.Index[str]") -> pd.MultiIndex:
    frame = pd.DataFrame({"name": names, "print": np.where(names.isin(repeated), fingerprint, 0)})
    return pd.MultiIndex.from_frame(frame.assign(seen=frame.groupby(["name", "print"], dropna=False).cumcount()))


def same_genes(fitted: Fitted) -> GeneMatch:
    return GeneMatch(fitted, fitted.names, np.arange(fitted.n_genes), np.zeros(fitted.n_genes, bool))


def match_genes(fitted: Fitted, var: pd.DataFrame | None, n_genes: int) -> GeneMatch:
    """By name. Where either side has no names, by position."""
    if var is None or fitted.gene_names is None:
        if n_genes != fitted.n_genes:
            raise ValueError(
                f"The model has {fitted.n_genes:,} genes and the counts have {n_genes:,}. "
                "To match genes by name, fit and apply the model on AnnData objects."
            )
        return same_genes(fitted)
    names, own = var.index, fitted.gene_names
    own_prints = fitted.pooled("residual_variance")
    prints = var[FINGERPRINT].to_numpy(np.float64) if FINGERPRINT in var else np.full(n_genes, -1.0)
    if names.equals(own) or np.array_equal(prints, own_prints):  # the latter: renamed since
        return GeneMatch(fitted, names, np.arange(n_genes), np.zeros(n_genes, bool))
    repeated = own[own.duplicated()].union(names[names.duplicated()]).unique()
    model_gene = _keys(own, own_prints, repeated).get_indexer(_keys(names, prints, repeated))
    return GeneMatch(fitted, names, model_gene, (model_gene < 0) & names.isin(own))
