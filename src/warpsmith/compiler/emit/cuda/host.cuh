// Runs a kernel on a CPU, to check it where there is no GPU. Each thread is a coroutine that runs
// until its next barrier, first to last in one block and last to first in the next, so a missing
// barrier shows as a wrong result. A generated kernel's access that is misaligned or outside every
// tensor is skipped and counted.

#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#define ON_HOST
#define DEVICE static inline
#define KERNEL(threads, blocks) static void
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    unsigned count() const { return x * y * z; }
    dim3 place(unsigned n) const { return {n % x, n / x % y, n / x / y}; }
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

struct Copy { void* to; const void* from; };
struct Thread { jmp_buf place; int waits_for; float offered; std::vector<Copy> copies; };
enum { UNSTARTED, NOBODY, WARP, BLOCK, FINISHED };
constexpr size_t STACK = 1 << 18;

static std::vector<Thread> threads;
static unsigned current;
static jmp_buf scheduler;
static std::function<void()> kernel;
static const long long* ranges;  // each tensor's first byte and the one past its last, then zero
static int faults;

static bool allowed(const void* pointer, int bytes) {
    const long long at = (long long)pointer;
    for (const long long* range = ranges; range[0]; range += 2)
        if (at % bytes == 0 && at >= range[0] && at + bytes <= range[1]) return true;
    faults++;
    return false;
}

static void wait(int group) {
    threads[current].waits_for = group;
    if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

// Only a thread's start takes a context, which costs a system call.
__attribute__((noinline)) static void resume(char* stack) {
    if (_setjmp(scheduler)) return;
    if (threads[current].waits_for == NOBODY) _longjmp(threads[current].place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK};
    makecontext(&context, [] { for (;;) kernel(), wait(FINISHED); }, 0);
    setcontext(&context);
}

static bool release(size_t first, size_t count, int group) {
    for (size_t n = first; n < first + count; n++)
        if (threads[n].waits_for != group) return false;
    for (size_t n = first; n < first + count; n++) threads[n].waits_for = NOBODY;
    return true;
}

// Returns the number of faults. `prepare` runs before each block.
static int launch(dim3 grid, dim3 block, const long long* tensors, std::function<void()> body,
                  std::function<void()> prepare = [] {}) {
    const unsigned count = block.count();
    std::unique_ptr<char[]> stacks(new char[count * STACK]);
    threads.assign(count, {});
    gridDim = grid, blockDim = block, kernel = body, ranges = tensors, faults = 0;
    for (unsigned number = 0; number < grid.count(); number++) {
        blockIdx = grid.place(number);
        prepare();
        for (bool moved = true; moved;) {
            for (unsigned turn = 0; turn < count; turn++) {
                current = number % 2 ? count - 1 - turn : turn;
                if (threads[current].waits_for > NOBODY) continue;
                threadIdx = block.place(current);
                resume(&stacks[current * STACK]);
            }
            moved = release(0, count, BLOCK);
            for (unsigned first = 0; first < count; first += 32) moved |= release(first, 32, WARP);
        }
        if (!release(0, count, FINISHED)) return faults + 1;  // a barrier that some never reach
    }
    return faults;
}

}  // namespace host

DEVICE void __syncwarp() { host::wait(host::WARP); }
DEVICE void __syncthreads() { host::wait(host::BLOCK); }

DEVICE float __shfl_xor_sync(unsigned, float value, int gap) {
    host::threads[host::current].offered = value;
    __syncwarp();
    value = host::threads[host::current ^ gap].offered;
    __syncwarp();
    return value;
}

DEVICE float __uint_as_float(unsigned bits) { return *(float*)&bits; }
DEVICE unsigned __float_as_uint(float value) { return *(unsigned*)&value; }

struct bf16;
struct f16;
template <int BYTES> struct Words;

template <int BYTES> DEVICE Words<BYTES> load_bytes(const void* from, bool inside) {
    Words<BYTES> got = {};
    if (inside && host::allowed(from, BYTES)) memcpy(&got, from, BYTES);
    return got;
}

template <int BYTES> DEVICE void store_bytes(void* to, bool inside, Words<BYTES> given) {
    if (inside && host::allowed(to, BYTES)) memcpy(to, &given, BYTES);
}

DEVICE void prefetch(const void* from) { host::allowed(from, 1); }

DEVICE void start_copy(void* to, const void* from) {
    memset(to, 255, 16);  // NaN until it is awaited
    if (host::allowed(from, 16)) host::threads[host::current].copies.push_back({to, from});
}

DEVICE void await_copies() {
    for (host::Copy copy : host::threads[host::current].copies) memcpy(copy.to, copy.from, 16);
    host::threads[host::current].copies.clear();
    __syncwarp();
}

DEVICE float widen(const f16&, unsigned word, int half) {
    const unsigned bits = word >> 16 * half, exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = ldexpf(exponent ? fraction + 1024 : 2 * fraction, (int)exponent - 25);
    const float value = exponent < 31 ? finite : fraction ? NAN : INFINITY;
    return bits & 32768 ? -value : value;
}

DEVICE unsigned half_bits(float x) {
    const float size = fabsf(x);
    const unsigned sign = __float_as_uint(x) >> 16 & 32768;
    if (!(size < 65520.f)) return sign | (x != x ? 0x7fff : 0x7c00);
    const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    return sign | (((exponent + 14) << 10) + (unsigned)rintf(ldexpf(size, 10 - exponent)));
}

DEVICE unsigned brain_bits(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE unsigned narrow(const f16&, float a, float b) { return half_bits(a) | half_bits(b) << 16; }
DEVICE unsigned narrow(const bf16&, float a, float b) { return brain_bits(a) | brain_bits(b) << 16; }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE float coarse_exp2(float x) { return exp2f(x); }
DEVICE float coarse_rsqrt(float x) { return rsqrtf(x); }
DEVICE float coarse_tanh(float x) { return tanhf(x); }
DEVICE float peak(float a, float b) { return a != a || a > b ? a : b; }
DEVICE float coarse_divide(float a, float b) { return a / b; }
