// Checks and per-gene summaries. One warp per row.

constexpr int BAD_INDEX = 1, UNORDERED = 2, BAD_VALUE = 4, FRACTIONAL = 8;
constexpr float MAX_COUNT = 1e12f;

// A row's total and its flaws.
struct RowCheck {
    i64 n_genes;
    double total = 0.0;
    int flaws = 0;
    int last_gene = -1;  // of the 32 entries before; only lane 0 has it

    // Returns whether the entry is safe to use as an index.
    __device__ bool add(Entry entry) {
        const int left_gene = __shfl_sync(ALL_LANES, entry.gene, (lane_index() + WARP - 1) % WARP);
        const int gene_before = lane_index() == 0 ? last_gene : left_gene;
        last_gene = left_gene;
        if (!entry.stored) return false;
        if (entry.gene < 0 || entry.gene >= n_genes) flaws |= BAD_INDEX;
        if (gene_before >= entry.gene) flaws |= UNORDERED;
        if (!(entry.count >= 0.f && entry.count <= MAX_COUNT)) flaws |= BAD_VALUE;
        if (entry.count != floorf(entry.count)) flaws |= FRACTIONAL;
        total += entry.count;
        return !(flaws & (BAD_INDEX | BAD_VALUE));
    }

    __device__ void report(double* row_total, int* all_flaws) {
        total = warp_sum(total);
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            flaws |= __shfl_xor_sync(ALL_LANES, flaws, distance);
        if (lane_index() != 0) return;
        *row_total = total;
        if (flaws) atomicOr(all_flaws, flaws);
    }
};

extern "C" __global__ void scan(const float* __restrict__ values, const int* __restrict__ genes,
                                const i64* __restrict__ offsets, i64 n_rows, i64 n_genes, double* totals,
                                int* all_flaws) {
    const i64 row = warp_index();
    if (row >= n_rows) return;
    RowCheck check = {n_genes};
    for_each_entry(values, genes, offsets[row], offsets[row + 1], [&](Entry entry) { check.add(entry); });
    check.report(&totals[row], all_flaws);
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

constexpr i64 NO_KEY = -1;

// A list that all warps append to. They contend for its one counter, so each lane holds a key back until some
// lane gets a second one. Keys past the capacity are only counted.
struct KeyList {
    i64* keys;
    i64 capacity;
    unsigned long long* n_keys;
    i64 held = NO_KEY;

    __device__ void append(i64 key) {
        if (__ballot_sync(ALL_LANES, key != NO_KEY && held != NO_KEY)) flush();
        if (key != NO_KEY) held = key;
    }

    __device__ void flush() {
        const unsigned holders = __ballot_sync(ALL_LANES, held != NO_KEY);
        if (!holders) return;
        const i64 first = lane_index() == 0 ? atomicAdd(n_keys, (unsigned long long)__popc(holders)) : 0;
        const i64 place = __shfl_sync(ALL_LANES, first, 0) + count_below(holders, lane_index());
        if (held != NO_KEY && place < capacity) keys[place] = held;
        held = NO_KEY;
    }
};

// Adds `step` to the histogram for each small count, and lists the large ones. With `scanning`, it does the work of
// `scan` in the same read. A step of -1 takes back a chunk that turned out to be flawed.
extern "C" __global__ void add_histogram(const float* __restrict__ values, const int* __restrict__ genes,
                                         const i64* __restrict__ offsets, i64 n_rows, i64 n_genes,
                                         const int* __restrict__ sample, i64 width, i64 step, int* histogram,
                                         i64* keys, i64 capacity, unsigned long long* n_keys, i64 scanning,
                                         double* totals, int* all_flaws) {
    const i64 row = warp_index();
    if (row >= n_rows) return;
    const i64 s = sample[row];
    if (s < 0 && !scanning) return;
    RowCheck check = {n_genes};
    KeyList large = {keys, capacity, n_keys};
    for_each_entry(values, genes, offsets[row], offsets[row + 1], [&](Entry entry) {
        const bool counted = check.add(entry) && s >= 0;
        const bool small = entry.count < (float)width;
        if (counted && small) atomicAdd(&histogram[(s * width + (int)entry.count) * n_genes + entry.gene], (int)step);
        large.append(counted && !small ? (s * n_genes + entry.gene) << 32 | __float_as_int(entry.count) : NO_KEY);
    });
    large.flush();
    if (scanning) check.report(&totals[row], all_flaws);
}
