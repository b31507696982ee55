// Sorts each row by gene, and adds up repeated genes. One block per row marks the row's genes in a bitmap;
// an entry's place is then the number of marks before its own. Unless `writing`, it only finds each row's length.

constexpr int WORD_BITS = 32, MAX_WORDS = 2048;

// By one warp: the marks before each word. Returns all marks.
__device__ inline int count_marks(const unsigned* marks, int n_words, int* marks_before) {
    const int lane = lane_index();
    int total = 0;
    for (int first = 0; first < n_words; first += WARP) {
        const int word = first + lane;
        const int own = word < n_words ? __popc(marks[word]) : 0;
        int running = own;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int earlier = __shfl_sync(ALL_LANES, running, (lane + WARP - distance) % WARP);
            if (lane >= distance) running += earlier;
        }
        if (word < n_words) marks_before[word] = total + running - own;
        total += __shfl_sync(ALL_LANES, running, WARP - 1);
    }
    return total;
}

// `out_values` must start as zeros.
extern "C" __global__ void sort_rows(const float* __restrict__ values, const int* __restrict__ genes,
                                     const i64* __restrict__ offsets, i64 n_genes, i64 writing, i64* out_offsets,
                                     float* out_values, int* out_genes) {
    __shared__ unsigned marks[MAX_WORDS];
    __shared__ int marks_before[MAX_WORDS];
    __shared__ int n_marks;
    const i64 row = blockIdx.x, start = offsets[row], stop = offsets[row + 1];
    i64 filled = writing ? out_offsets[row] : 0;
    for (int first_gene = 0; first_gene < n_genes; first_gene += MAX_WORDS * WORD_BITS) {
        const int span = min((int)n_genes - first_gene, MAX_WORDS * WORD_BITS);
        const int n_words = (span + WORD_BITS - 1) / WORD_BITS;
        for (int word = threadIdx.x; word < n_words; word += blockDim.x) marks[word] = 0;
        __syncthreads();
        for (i64 i = start + threadIdx.x; i < stop; i += blockDim.x) {
            const int bit = genes[i] - first_gene;
            if (bit >= 0 && bit < span) atomicOr(&marks[bit / WORD_BITS], 1u << bit % WORD_BITS);
        }
        __syncthreads();
        if (threadIdx.x < WARP) {
            const int total = count_marks(marks, n_words, marks_before);
            if (threadIdx.x == 0) n_marks = total;
        }
        __syncthreads();
        if (writing)
            for (i64 i = start + threadIdx.x; i < stop; i += blockDim.x) {
                const int bit = genes[i] - first_gene;
                if (bit < 0 || bit >= span) continue;
                const int word = bit / WORD_BITS;
                const i64 place = filled + marks_before[word] + count_below(marks[word], bit % WORD_BITS);
                out_genes[place] = genes[i];
                atomicAdd(&out_values[place], values[i]);
            }
        filled += n_marks;
        __syncthreads();
    }
    if (!writing && threadIdx.x == 0) out_offsets[row + 1] = filled;
}
