// Chebyshev moments of depth, weighted by each gene's counts. One warp per row, one order per lane,
// so that the atomics of a warp fall on adjacent addresses.

extern "C" __global__ void add_depth_moments(const float* __restrict__ values, const int* __restrict__ genes,
                                             const i64* __restrict__ offsets, i64 n_rows, i64 n_genes,
                                             const int* __restrict__ sample, const double* __restrict__ position,
                                             const int* __restrict__ slot, i64 n_slots, i64 order,
                                             double* moments) {
    const i64 row = warp_index();
    if (row >= n_rows || sample[row] < 0) return;
    const i64 start = offsets[row], stop = offsets[row + 1], s = sample[row];
    const int lane = lane_index();
    const double angle = acos(position[row]);
    for (i64 k = lane; k < order; k += WARP) {  // order is a multiple of the warp size
        const double chebyshev = cos(k * angle);
        double* sums = moments + s * n_slots * order + k;
        atomicAdd(&sums[(n_slots - 1) * order], chebyshev);
        for (i64 first = start; first < stop; first += WARP) {
            const i64 i = first + lane;
            const int own_slot = i < stop ? slot[s * n_genes + genes[i]] : -1;
            const float own_value = i < stop ? values[i] : 0.f;
            for (unsigned left = __ballot_sync(ALL_LANES, own_slot >= 0); left; left &= left - 1) {
                const int source = __ffs(left) - 1;
                const i64 target = __shfl_sync(ALL_LANES, own_slot, source);
                const float value = __shfl_sync(ALL_LANES, own_value, source);
                atomicAdd(&sums[target * order], value * chebyshev);
            }
        }
    }
}
