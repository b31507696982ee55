// The methods that SCTransform is compared with. One warp per row.

typedef unsigned long long u64;

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

extern "C" __global__ void add_gene_sums(const float* __restrict__ values, const int* __restrict__ genes,
                                         const i64* __restrict__ offsets, i64 n_rows, i64 n_genes,
                                         const int* __restrict__ sample, const double* __restrict__ scale,
                                         i64 binomial, double* sums) {
    const i64 row = warp_index();
    if (row >= n_rows || sample[row] < 0) return;
    for (i64 i = offsets[row] + lane_index(); i < offsets[row + 1]; i += WARP) {
        const double count = values[i], v = count * scale[row];
        if (count == 0.0) continue;
        double* own = sums + 3 * (sample[row] * n_genes + genes[i]);
        atomicAdd(own, v);
        atomicAdd(own + 1, !binomial ? v * v : count * log(v) + (v < 1.0 ? (1.0 / scale[row] - count) * log1p(-v) : 0.0));
        atomicAdd(own + 2, 1.0);
    }
}

extern "C" __global__ void log_scaled(const float* __restrict__ values, const i64* __restrict__ offsets,
                                      i64 n_rows, const double* __restrict__ scale, float* __restrict__ out) {
    const i64 row = warp_index();
    if (row >= n_rows) return;
    const float factor = (float)scale[row];
    for (i64 i = offsets[row] + lane_index(); i < offsets[row + 1]; i += WARP) out[i] = log1pf(values[i] * factor);
}

// The output function of SplitMix64.
__device__ inline u64 mix(u64 state) {
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ull;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBull;
    return state ^ (state >> 31);
}

extern "C" __global__ void thinned(const float* __restrict__ values, const int* __restrict__ genes,
                                   const i64* __restrict__ offsets, i64 n_rows,
                                   const unsigned long long* __restrict__ keys, const double* __restrict__ chance,
                                   float* __restrict__ out) {
    const i64 row = warp_index();
    if (row >= n_rows) return;
    const u64 limit = (u64)(chance[row] * (double)(1ull << 53));
    for (i64 i = offsets[row] + lane_index(); i < offsets[row + 1]; i += WARP) {
        u64 state = mix(keys[row] + GOLDEN * (u64)genes[i]);
        i64 kept = 0;
        for (i64 left = (i64)values[i]; left > 0; --left) {
            state += GOLDEN;
            kept += (mix(state) >> 11) < limit;
        }
        out[i] = (float)kept;
    }
}
