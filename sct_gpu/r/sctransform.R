# Seurat::SCTransform, computed by the Python package sct_gpu. Load it with
#   source(reticulate::import("sct_gpu.r")$script())
# The arguments mean what they mean in Seurat; any other is an error. Split layers get a model each.
SCTransformGPU <- function(object, assay = "RNA", new.assay.name = "SCT", do.correct.umi = TRUE, ncells = 5000,
                           variable.features.n = 3000, vars.to.regress = NULL, do.scale = FALSE, do.center = TRUE,
                           clip.range = NULL, vst.flavor = "v2", return.only.var.genes = TRUE, seed.use = 1448145,
                           min_cells = 5, n_genes = 2000, verbose = TRUE, backend = "auto") {
  if (!identical(vst.flavor, "v2") && !identical(vst.flavor, "v1")) stop("vst.flavor must be 'v2' or 'v1'.")
  if (is.null(variable.features.n) || is.null(seed.use)) stop("variable.features.n and seed.use must be numbers.")
  if (!is.null(clip.range) && (length(clip.range) != 2 || sum(clip.range) != 0 && any(is.finite(clip.range)))) {
    stop("clip.range must be symmetric, such as c(-10, 10).")
  }
  if (assay == new.assay.name) stop("new.assay.name must differ from assay, or the raw counts would be lost.")
  unknown <- setdiff(vars.to.regress, colnames(object[[]]))
  if (length(unknown) > 0) stop("vars.to.regress: no such column of the metadata: ", toString(unknown))

  input <- object[[assay]]
  layers <- SeuratObject::Layers(input, search = "counts")
  if (length(layers) == 0) stop("Assay ", assay, " has no counts.")
  is_split <- length(layers) > 1
  joined <- if (is_split) SeuratObject::JoinLayers(input, layers = "counts") else input
  counts <- SeuratObject::as.sparse(SeuratObject::LayerData(joined, layer = if (is_split) "counts" else layers))
  cells <- colnames(counts)
  layer_of <- rep(1L, length(cells))
  for (k in seq_along(layers)[-1]) layer_of[cells %in% SeuratObject::Cells(input, layer = layers[k])] <- k
  if (any(Matrix::colSums(counts) == 0)) stop("Some cells have no counts. Seurat's models cannot hold them: drop them.")

  covariates <- object[[]][cells, vars.to.regress, drop = FALSE]
  if (anyNA(covariates)) stop("vars.to.regress has missing values in ", sum(!complete.cases(covariates)), " cells.")
  columns <- lapply(covariates, function(v) if (is.numeric(v)) as.numeric(v) else as.character(v))
  whole <- function(n) if (!is.null(n)) as.integer(n)
  result <- reticulate::import("sct_gpu.r")$run(
    as.array(counts@x), as.array(counts@i), as.array(counts@p), nrow(counts), c(columns, list(.layer = layer_of)),
    !return.only.var.genes,
    list(
      flavor = vst.flavor, n_top_genes = whole(variable.features.n), split_by = if (is_split) ".layer",
      vars_to_regress = if (length(vars.to.regress) > 0) as.list(vars.to.regress), fit_cells = whole(ncells),
      fit_genes = whole(n_genes), min_cells = whole(min_cells), clip = clip.range[2], center = do.center,
      scale = do.scale, seed = whole(seed.use), backend = backend, progress = if (!verbose) FALSE
    )
  )

  genes <- rownames(counts)
  kept <- as.vector(result$kept)
  corrected <- if (!do.correct.umi) counts[kept, ] else methods::new(
    "dgCMatrix", x = as.vector(result$x), i = as.vector(result$i), p = as.vector(result$p),
    Dim = c(sum(kept), length(cells)), Dimnames = list(genes[kept], cells)
  )
  depth <- as.vector(result$depth)
  models <- lapply(seq_along(layers), function(k) {
    model <- result$models[[k]]
    own <- layer_of == k
    methods::new(
      "SCTModel",
      feature.attributes = data.frame(lapply(model$columns, as.vector), row.names = genes[model$genes], check.names = FALSE),
      cell.attributes = data.frame(
        umi = depth[own], log_umi = log10(depth[own]), cells_step1 = as.vector(result$drawn)[own], row.names = cells[own]
      ),
      clips = list(vst = c(-1, 1) * sqrt(sum(own)), sct = c(-1, 1) * result$clip),
      umi.assay = assay,
      model = "y ~ log_umi",
      arguments = list(
        latent_var = "log_umi", min_cells = min_cells, residual_type = "pearson", vst.flavor = vst.flavor,
        min_variance = if (vst.flavor == "v2") "umi_median" else -Inf, set_min_var = if (vst.flavor == "v2") model$floor else -Inf,
        gmean_eps = 1, bin_size = 500, res_clip_range = c(-1, 1) * sqrt(sum(own)), sct.clip.range = c(-1, 1) * result$clip
      ),
      # All layers are corrected to the least median depth, as PrepSCTFindMarkers would do.
      median_umi = if (do.correct.umi) min(tapply(depth, layer_of, stats::median)) else stats::median(depth[own])
    )
  })
  names(models) <- make.unique(rep("model1", length(layers)))

  output <- methods::as(SeuratObject::CreateAssayObject(counts = corrected), "SCTAssay")
  corrected@x <- log1p(corrected@x)
  output@data <- corrected
  dimnames(result$residuals) <- list(genes[result$residual_genes], cells)
  output@scale.data <- result$residuals
  output@SCTModel.list <- models
  output@var.features <- genes[result$variable_genes]
  object[[new.assay.name]] <- output
  SeuratObject::DefaultAssay(object) <- new.assay.name
  if (verbose) message("Set default assay to ", new.assay.name)
  SeuratObject::LogSeuratCommand(object)
}
