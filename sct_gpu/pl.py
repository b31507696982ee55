"""Plots of a fit and of the Poisson test. They need matplotlib, and return the axes that they drew on."""

from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData

from sct_gpu.model.sct_model import SCTModel
from sct_gpu.settings import check_choice, check_count

__all__ = ["overdispersed_share", "parameters", "residual_variance"]

Parameter = Literal["theta", "intercept", "slope"]
GREY, RED, BLUE = "#9aa0a6", "#c5221f", "#1a5fb4"
ABUNDANCE = "Geometric mean of counts"
DOTS = {"s": 4, "linewidths": 0, "rasterized": True}
LABEL_POINTS = 7


def require_matplotlib() -> Any:
    try:
        import matplotlib.figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return matplotlib


def _axes(ax: Any, x_label: str, y_label: str) -> Any:
    if ax is None:
        require_matplotlib()
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(4.5, 3.6), layout="constrained")[1]
    ax.set(xscale="log", xlabel=x_label, ylabel=y_label)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _eligible_genes(fit: AnnData | SCTModel, sample: object) -> pd.DataFrame:
    model = fit if isinstance(fit, SCTModel) else SCTModel.from_anndata(fit)
    genes = model.genes
    if model.samples or sample is not None:
        own = model.sample_genes(model.samples[0] if sample is None else sample)
        genes = own.assign(highly_variable=genes["highly_variable"].to_numpy())
    return genes[genes["eligible"].to_numpy()]


def parameters(
    fit: AnnData | SCTModel, parameter: Parameter = "theta", *, sample: object = None, ax: Any = None
) -> Any:
    """A parameter's raw estimates and its regularized curve, against abundance. Infinite thetas are left out.

    Parameters
    ----------
    fit
        A normalized AnnData or a model.
    sample
        With `split_by`, the sample to show; by default the first.
    """
    check_choice("parameter", parameter, get_args(Parameter))
    genes = _eligible_genes(fit, sample).sort_values("gmean")
    ax = _axes(ax, ABUNDANCE, parameter.capitalize())
    raw = genes[np.isfinite(genes[f"raw_{parameter}"].to_numpy())]
    for is_outlier, colour, label in ((False, GREY, "Raw estimate"), (True, RED, "Left out of the curve")):
        if len(some := raw[raw["outlier"].to_numpy() == is_outlier]):
            ax.scatter(some["gmean"], some[f"raw_{parameter}"], color=colour, label=label, **DOTS)
    curve = genes[np.isfinite(genes[parameter].to_numpy()) & ~genes["poisson"].to_numpy()]
    ax.plot(curve["gmean"], curve[parameter], color=BLUE, label="Regularized")
    if parameter == "theta" and len(curve):
        ax.set_yscale("log")
    ax.legend(frameon=False, markerscale=3, fontsize="small", loc="lower right")
    return ax


def residual_variance(fit: AnnData | SCTModel, *, n_labels: int = 10, sample: object = None, ax: Any = None) -> Any:
    """Each gene's residual variance against abundance, with the top `n_labels` named. It is 1 where the model fits."""
    check_count("n_labels", n_labels, 0)
    genes = _eligible_genes(fit, sample).query("residual_variance > 0")
    ax = _axes(ax, ABUNDANCE, "Residual variance")
    for is_variable, colour, label in ((False, GREY, "Other genes"), (True, BLUE, "Variable genes")):
        some = genes[genes["highly_variable"].to_numpy() == is_variable]
        ax.scatter(some["gmean"], some["residual_variance"], color=colour, label=label, **DOTS)
    ax.axhline(1, color="black", linewidth=0.6)
    ax.set_yscale("log")
    # Names stand in a column at the upper left, where there are no genes, so that they cannot overlap.
    for place, (name, gene) in enumerate(genes.nlargest(n_labels, "residual_variance").iterrows()):
        ax.annotate(
            str(name),
            (gene["gmean"], gene["residual_variance"]),
            (48, -LABEL_POINTS * (1 + 1.25 * place)),
            textcoords=_upper_left(ax),
            ha="right",
            va="center",
            fontsize=LABEL_POINTS,
            parse_math=False,
            arrowprops={"arrowstyle": "-", "linewidth": 0.3, "color": GREY, "relpos": (1, 0.5)},
        )
    ax.legend(frameon=False, markerscale=3, fontsize="small", loc="lower right")
    return ax


def _upper_left(ax: Any) -> Any:
    from matplotlib.text import OffsetFrom

    return OffsetFrom(ax, (0, 1))


def overdispersed_share(test: pd.DataFrame, *, label: str | None = None, ax: Any = None) -> Any:
    """The share of genes that fail `sct_gpu.tl.poisson_test`, in bins of half a decade of mean count.

    Parameters
    ----------
    label
        For the legend, when several data sets share `ax`.
    """
    tested = test[test["q_value"].notna().to_numpy()]
    middle = 10 ** ((np.floor(2 * np.log10(tested["mean"].to_numpy())) + 0.5) / 2)
    share = 100 * tested["overdispersed"].groupby(middle).mean()
    ax = _axes(ax, "Mean count", "Overdispersed genes (%)")
    ax.plot(share.index, share.to_numpy(), marker="o", markersize=4, label=label)
    ax.set_ylim(-3, 103)
    if label is not None:
        ax.legend(frameon=False, fontsize="small")
    return ax


def save_overview(model: SCTModel, path: Path) -> None:
    """Theta, the intercept and the residual variance, side by side."""
    figure = require_matplotlib().figure.Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    parameters(model, "theta", ax=left)
    parameters(model, "intercept", ax=middle)
    residual_variance(model, ax=right)
    if model.samples:
        figure.suptitle(f"Sample {model.samples[0]}", parse_math=False)
    figure.savefig(path, dpi=110)
