// Per-gene sums of clipped residuals: those of an all-zero matrix, plus what the stored entries change.

// One warp per gene; its lanes share out the depths.
extern "C" __global__ void zero_residual_sums(i64 n_genes, const float2* __restrict__ table,
                                              const float* __restrict__ tilt, i64 tilted,
                                              const float* __restrict__ floors, i64 deviance, i64 n_depths,
                                              const float* __restrict__ depths, i64 n_terms,
                                              const double* __restrict__ weights, float ranking_clip,
                                              float output_clip, double* ranked, double* excess,
                                              double* crossed) {
    const i64 gene = warp_index();
    if (gene >= n_genes) return;
    for (i64 term = 0; term <= n_terms; ++term) {
        double r1 = 0.0, r2 = 0.0, o1 = 0.0, o2 = 0.0;
        for (i64 i = lane_index(); i < n_depths; i += WARP) {
            const float z = residual(0.f, expect(table, tilt, tilted, gene, depths[i]), floors[0], deviance);
            const double weight = weights[term * n_depths + i];
            const double r = clip(z, ranking_clip), o = clip(z, output_clip);
            r1 += weight * r;
            r2 += weight * r * r;
            o1 += weight * o;
            o2 += weight * o * o;
        }
        r1 = warp_sum(r1);
        r2 = warp_sum(r2);
        o1 = warp_sum(o1);
        o2 = warp_sum(o2);
        if (lane_index() != 0) continue;
        if (term > 0) {
            crossed[gene * n_terms + term - 1] = o1;
        } else {
            ranked[2 * gene] = r1;
            ranked[2 * gene + 1] = r2;
            excess[2 * gene] = o1 - r1;
            excess[2 * gene + 1] = o2 - r2;
        }
    }
}

// One warp per row. Atomics bound the speed, so an entry that neither clip cuts costs only two.
extern "C" __global__ void add_residual_sums(
    const float* __restrict__ values, const int* __restrict__ genes, const i64* __restrict__ offsets, i64 n_rows,
    i64 n_genes, const int* __restrict__ sample, const float* __restrict__ depths, i64 n_terms,
    const float* __restrict__ covariates, const float2* __restrict__ table, const float* __restrict__ tilt,
    i64 tilted, const float* __restrict__ floors, i64 deviance, const float* __restrict__ ranking_clips,
    float output_clip, double* ranked, double* excess, double* crossed) {
    const i64 row = warp_index();
    if (row >= n_rows || sample[row] < 0) return;
    const i64 s = sample[row], stop = offsets[row + 1];
    const float depth = depths[row], floor = floors[s], ranking_clip = ranking_clips[s];
    for (i64 i = offsets[row] + lane_index(); i < stop; i += WARP) {
        const i64 gene = s * n_genes + genes[i];
        const Expectation e = expect(table, tilt, tilted, gene, depth);
        const float z = residual(values[i], e, floor, deviance), z0 = residual(0.f, e, floor, deviance);
        const double r = clip(z, ranking_clip), r0 = clip(z0, ranking_clip);
        const double square_change = r * r - r0 * r0;
        double change = r - r0;
        atomicAdd(&ranked[2 * gene], change);
        atomicAdd(&ranked[2 * gene + 1], square_change);
        if (fmaxf(z, -z0) > fminf(ranking_clip, output_clip)) {
            const double o = clip(z, output_clip), o0 = clip(z0, output_clip);
            atomicAdd(&excess[2 * gene], o - o0 - change);
            atomicAdd(&excess[2 * gene + 1], o * o - o0 * o0 - square_change);
            change = o - o0;
        }
        for (i64 term = 0; term < n_terms; ++term) {
            const float covariate = covariates[row * n_terms + term];
            if (covariate != 0.f) atomicAdd(&crossed[gene * n_terms + term], covariate * change);
        }
    }
}
