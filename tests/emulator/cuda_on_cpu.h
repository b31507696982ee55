// Runs CUDA C on the CPU, for tests. Each CUDA thread is a fiber that runs until it must wait for others.
// It checks logic, not speed, and is no stand-in for a run on a GPU.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#define __global__
#define __device__
#define __shared__ static

using std::min;

struct alignas(8) float2 {
    float x, y;
};
static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim;

namespace emulator {
constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
enum State { READY, AT_WARP_CALL, AT_BARRIER, DONE };
enum Outcome { FINE, DIVERGED_WARP, DIVERGED_BLOCK };

struct Fiber {
    jmp_buf resume;
    State state;
    int line, calls;
    unsigned long long shown[2];  // by turns, as a lane may reach its next call before the others have read
};
static Fiber fibers[MOST_THREADS];
static int n_fibers;
static jmp_buf scheduler;
static void (*kernel)(void**);
static void** arguments;

static void wait(State state, int line) {
    Fiber& own = fibers[threadIdx.x];
    own.state = state;
    own.line = line;
    if (!_setjmp(own.resume)) _longjmp(scheduler, 1);
}

static void live() {
    for (;;) {
        wait(DONE, 0);
        kernel(arguments);
    }
}

static __attribute__((noinline)) void enter(int thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

static __attribute__((noinline)) void create(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static bool together(const Fiber* group, int size) {
    return std::all_of(group, group + size,
                       [&](const Fiber& one) { return one.state == group->state && one.line == group->line; });
}

// A warp runs as far as it can before the next one starts, so a missing barrier shows in one of the two orders.
static Outcome run_block(int n_threads, bool reverse) {
    for (int thread = 0; thread < n_threads; ++thread) fibers[thread].calls = 0;
    do {
        for (int turn = 0; turn < n_threads; turn += 32) {
            const int first = reverse ? n_threads - 32 - turn : turn;
            do {
                for (int lane = 0; lane < 32; ++lane) enter(first + (reverse ? 31 - lane : lane));
                if (!together(fibers + first, 32)) return DIVERGED_WARP;
            } while (fibers[first].state == AT_WARP_CALL);
        }
        if (!together(fibers, n_threads)) return DIVERGED_BLOCK;
    } while (fibers[0].state == AT_BARRIER);
    return FINE;
}

static int launch(void (*body)(void**), void** values, unsigned n_blocks, int n_threads, bool reverse) {
    while (n_fibers < n_threads) create(n_fibers++);
    kernel = body;
    arguments = values;
    blockDim.x = n_threads;
    for (unsigned block = 0; block < n_blocks; ++block) {
        blockIdx.x = reverse ? n_blocks - 1 - block : block;
        if (const Outcome outcome = run_block(n_threads, reverse)) {
            n_fibers = 0;  // they are stuck inside the kernel
            return outcome;
        }
    }
    return FINE;
}

template <typename T>
int show(unsigned mask, T value, int line) {
    if (mask != 0xffffffffu) abort();
    const int turn = fibers[threadIdx.x].calls++ & 1;
    memcpy(&fibers[threadIdx.x].shown[turn], &value, sizeof value);
    wait(AT_WARP_CALL, line);
    return turn;
}

template <typename T>
T shown_by(int lane, int turn) {
    T value;
    memcpy(&value, &fibers[threadIdx.x / 32 * 32 + lane % 32].shown[turn], sizeof value);
    return value;
}
}  // namespace emulator

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
    return emulator::shown_by<T>(lane, emulator::show(mask, value, line));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, (threadIdx.x % 32) ^ distance, line);
}
inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const int turn = emulator::show(mask, vote, line);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= unsigned(emulator::shown_by<bool>(lane, turn)) << lane;
    return votes;
}
inline void __syncthreads(int line = __builtin_LINE()) { emulator::wait(emulator::AT_BARRIER, line); }

template <typename T, typename V>
T atomicAdd(T* address, V value) {
    const T old = *address;
    *address += value;
    return old;
}
template <typename T>
void atomicOr(T* address, T value) {
    *address |= value;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline int __float_as_int(float x) {
    int bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}
