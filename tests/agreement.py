"""How far a fit is from R's results for the same counts, and how far it may be."""

import numpy as np

GIVEN_DRAW = {"raw_theta": 1e-4, "variance": 2e-3, "genes_lost": 5 / 3000, "residuals": 5e-4, "corrected": 5e-4}
OWN_DRAW = {"variance": 3e-2, "genes_lost": 30 / 3000, "residuals": 5e-3, "corrected": 5e-3}


def _most(errors):
    """What 99% of the errors stay within. NaN counts as too large."""
    return np.quantile(np.nan_to_num(errors, nan=np.inf), 0.99, method="higher")


def distances(model, adata, reference, given_draw, **run):
    """One figure for each row of the limits that the reference has arrays for."""
    genes, found = model.genes, {}
    if given_draw and "raw_theta" in reference:
        finite = np.isfinite(reference["raw_theta"])
        ours = genes["raw_theta"].to_numpy()[reference["fit_genes"]]
        found["raw_theta"] = _most(np.abs(ours[finite] / reference["raw_theta"][finite] - 1))
    if "residual_variance" in reference:
        theirs = reference["residual_variance"]
        gap = np.abs(genes["residual_variance"].to_numpy()[reference["genes"]] - theirs)
        found["variance"] = _most(np.where(gap <= 1e-6, 0, gap / np.maximum(theirs, 1e-30)))
    if "variable_genes" in reference:
        found["genes_lost"] = 1 - genes["highly_variable"].to_numpy()[reference["variable_genes"]].mean()

    probes = reference["probe_cells"]
    residuals = model.residuals(adata, genes=reference["residual_genes"], **run)[probes]
    found["residuals"] = np.sqrt(np.mean((residuals - reference["residuals"]) ** 2))
    if "corrected" in reference:
        corrected = model.corrected_counts(adata, **run)[probes][:, reference["corrected_genes"]].toarray()
        if model.samples:  # Seurat zeroes a gene in a sample where it is not eligible
            eligible = {label: model.sample_genes(label)["eligible"].to_numpy() for label in model.samples}
            labels = adata.obs[model.options["split_by"]].iloc[probes]
            corrected *= np.array([eligible[label][reference["corrected_genes"]] for label in labels])
        found["corrected"] = (corrected != reference["corrected"]).sum() / np.count_nonzero(reference["corrected"])
    return found


def assert_agrees(model, adata, reference, given_draw, **run):
    limits = GIVEN_DRAW if given_draw else OWN_DRAW
    found = distances(model, adata, reference, given_draw, **run)
    assert all(value <= limits[name] for name, value in found.items()), f"{found} against {limits}"
