// Checks and per-gene summaries. One warp per row.

constexpr int BAD_INDEX = 1, UNORDERED = 2, BAD_VALUE = 4, FRACTIONAL = 8;
constexpr float MAX_COUNT = 1e12f;

extern "C" __global__ void scan(const float* __restrict__ values, const int* __restrict__ genes,
                                const i64* __restrict__ offsets, i64 n_rows, i64 n_genes, double* totals,
                                int* all_flaws) {
    const i64 row = warp_index();
    if (row >= n_rows) return;
    const i64 start = offsets[row], stop = offsets[row + 1];
    double total = 0.0;
    int flaws = 0;
    for (i64 i = start + lane_index(); i < stop; i += WARP) {
        const float value = values[i];
        const int gene = genes[i];
        if (gene < 0 || gene >= n_genes) flaws |= BAD_INDEX;
        if (i > start && genes[i - 1] >= gene) flaws |= UNORDERED;
        if (!(value >= 0.f && value <= MAX_COUNT)) flaws |= BAD_VALUE;
        if (value != floorf(value)) flaws |= FRACTIONAL;
        total += value;
    }
    total = warp_sum(total);
    if (lane_index() == 0) totals[row] = total;
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        flaws |= __shfl_xor_sync(ALL_LANES, flaws, distance);
    if (flaws && lane_index() == 0) atomicOr(all_flaws, flaws);
}

extern "C" __global__ void row_sums(const float* __restrict__ values, const int* __restrict__ genes,
                                    const i64* __restrict__ offsets, i64 n_rows,
                                    const double* __restrict__ weights, double* sums) {
    const i64 row = warp_index();
    if (row >= n_rows) return;
    double total = 0.0, detected = 0.0;
    for (i64 i = offsets[row] + lane_index(); i < offsets[row + 1]; i += WARP) {
        total += weights[genes[i]] * values[i];
        detected += values[i] > 0.f ? weights[genes[i]] : 0.0;
    }
    total = warp_sum(total);
    detected = warp_sum(detected);
    if (lane_index() == 0) {
        sums[2 * row] = total;
        sums[2 * row + 1] = detected;
    }
}

extern "C" __global__ void add_histogram(const float* __restrict__ values, const int* __restrict__ genes,
                                         const i64* __restrict__ offsets, i64 n_rows, i64 n_genes,
                                         const int* __restrict__ sample, i64 width, int* histogram, i64* keys,
                                         unsigned long long* n_keys) {
    const i64 row = warp_index();
    if (row >= n_rows || sample[row] < 0) return;
    const i64 start = offsets[row], stop = offsets[row + 1], s = sample[row];
    const int lane = lane_index();
    const float limit = (float)width;
    int n_large = 0;
    for (i64 i = start + lane; i < stop; i += WARP) {
        const float value = values[i];
        if (value < limit)
            atomicAdd(&histogram[(s * width + (int)value) * n_genes + genes[i]], 1);
        else
            ++n_large;
    }
    n_large = warp_sum(n_large);
    if (n_large == 0) return;

    // Room for the whole row is taken at once, because all rows contend for this one counter.
    unsigned long long filled = lane == 0 ? atomicAdd(n_keys, (unsigned long long)n_large) : 0;
    filled = __shfl_sync(ALL_LANES, filled, 0);
    for (i64 first = start; first < stop; first += WARP) {
        const i64 i = first + lane;
        const bool large = i < stop && values[i] >= limit;
        const unsigned lanes = __ballot_sync(ALL_LANES, large);
        if (large)
            keys[filled + count_below(lanes, lane)] = (s * n_genes + genes[i]) << 32 | __float_as_int(values[i]);
        filled += __popc(lanes);
    }
}
