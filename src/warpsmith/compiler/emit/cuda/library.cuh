// What generated window kernels call. The first part is all that speaks to the hardware:
// `host.cuh` replaces it, to run the same kernels on a CPU.

struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

// BYTES of neighbouring elements, as they were loaded.
template <int BYTES> struct alignas(BYTES < 4 ? 4 : BYTES) Words { unsigned word[(BYTES + 3) / 4]; };

#ifndef ON_HOST
#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

// Predicated in PTX: a branch would keep the assembler from moving loads ahead of their uses.
template <int BYTES> DEVICE Words<BYTES> load_bytes(const void* from, bool inside) {
    Words<BYTES> got = {};
    unsigned* w = got.word;
#define IF "{ .reg .pred p; setp.ne.b32 p, %"
    if constexpr (BYTES == 16)
        asm(IF "5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
            : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) : "l"(from), "r"((int)inside));
    else if constexpr (BYTES == 8)
        asm(IF "3, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%2]; }"
            : "+r"(w[0]), "+r"(w[1]) : "l"(from), "r"((int)inside));
    else if constexpr (BYTES == 4)
        asm(IF "2, 0; @p ld.global.nc.b32 %0, [%1]; }" : "+r"(w[0]) : "l"(from), "r"((int)inside));
    else if constexpr (BYTES == 2)
        asm(IF "2, 0; @p ld.global.nc.u16 %0, [%1]; }" : "+r"(w[0]) : "l"(from), "r"((int)inside));
    else
        asm(IF "2, 0; @p ld.global.nc.u8 %0, [%1]; }" : "+r"(w[0]) : "l"(from), "r"((int)inside));
    return got;
}

template <int BYTES> DEVICE void store_bytes(void* to, bool inside, Words<BYTES> given) {
    const unsigned* w = given.word;
    if constexpr (BYTES == 16)
        asm volatile(IF "1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5}; }"
            :: "l"(to), "r"((int)inside), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    else if constexpr (BYTES == 8)
        asm volatile(IF "1, 0; @p st.global.v2.b32 [%0], {%2, %3}; }"
            :: "l"(to), "r"((int)inside), "r"(w[0]), "r"(w[1]));
    else if constexpr (BYTES == 4)
        asm volatile(IF "1, 0; @p st.global.b32 [%0], %2; }" :: "l"(to), "r"((int)inside), "r"(w[0]));
    else if constexpr (BYTES == 2)
        asm volatile(IF "1, 0; @p st.global.u16 [%0], %2; }" :: "l"(to), "r"((int)inside), "r"(w[0]));
    else
        asm volatile(IF "1, 0; @p st.global.u8 [%0], %2; }" :: "l"(to), "r"((int)inside), "r"(w[0]));
#undef IF
}

DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" :: "l"(from)); }

// Sixteen bytes from global to shared memory, which have arrived after `await_copies`.
DEVICE void start_copy(void* to, const void* from) {
    unsigned address = (unsigned)__cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from) : "memory");
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
}

DEVICE float widen(f16, unsigned word, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16 * half)));
    return value;
}

DEVICE unsigned narrow(f16, float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

DEVICE unsigned narrow(bf16, float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

#define INSTRUCTION(name, text) \
    DEVICE float name(float x) { asm(text " %0, %0;" : "+f"(x)); return x; }
INSTRUCTION(coarse_exp2, "ex2.approx.ftz.f32")
INSTRUCTION(coarse_rsqrt, "rsqrt.approx.ftz.f32")
INSTRUCTION(coarse_tanh, "tanh.approx.f32")

// One instruction, where `maximum` takes three.
DEVICE float peak(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float coarse_divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Elements.

DEVICE float widen(bf16, unsigned word, int half) {
    return __uint_as_float(half ? word & 0xffff0000u : word << 16);
}

template <int COUNT, class T>
DEVICE Words<COUNT * sizeof(T)> load(const T* from, bool inside = true) {
    return load_bytes<COUNT * sizeof(T)>(from, inside);
}

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;

template <class T, int BYTES> DEVICE auto element(const Words<BYTES>& words, int n) {
    if constexpr (is_float<T>) return __uint_as_float(words.word[n]);
    else if constexpr (sizeof(T) == 2) return widen(T(), words.word[n / 2], n % 2);
    else if constexpr (sizeof(T) == 1) return (words.word[n / 4] >> n % 4 * 8 & 255) != 0;
    else if constexpr (sizeof(T) == 4) return (T)words.word[n];
    else return (T)((unsigned long long)words.word[2 * n + 1] << 32 | words.word[2 * n]);
}

template <class T, class... Floats> DEVICE auto pack(Floats... given) {
    constexpr int COUNT = sizeof...(given);
    const float values[] = {given..., 0.f};
    Words<COUNT * sizeof(T)> words;
#pragma unroll
    for (int n = 0; n < COUNT; n += 4 / sizeof(T)) {
        if constexpr (is_float<T>) words.word[n] = __float_as_uint(values[n]);
        else words.word[n / 2] = narrow(T(), values[n], values[n + 1]);
    }
    return words;
}

template <class T, class... Floats> DEVICE void store(T* to, bool inside, Floats... values) {
    store_bytes(to, inside, pack<T>(values...));
}

template <class T> DEVICE float rounded(float x) { return widen(T(), narrow(T(), x, 0.f), 0); }

// Rows that go through shared memory. Each lane of a warp has a row of BYTES, and the 32 rows lie
// end to end in global memory, where the warp moves them together. In shared memory they are
// PITCH apart, which spreads the lanes over the banks.

template <int BYTES, int PITCH> DEVICE int in_shared(int at) {
    return BYTES == PITCH ? at : at + at / BYTES * (PITCH - BYTES);
}

template <int BYTES, int PITCH> DEVICE void fetch_rows(char* rows, const void* own, int lane) {
    const char* first = (const char*)own - lane * BYTES + lane * 16;
#pragma unroll
    for (int at = 0; at < 32 * BYTES; at += 512)
        if (at + 512 <= 32 * BYTES || at + lane * 16 < 32 * BYTES)
            start_copy(rows + in_shared<BYTES, PITCH>(at + lane * 16), first + at);
}

template <int BYTES, int PITCH> DEVICE void flush_rows(const char* rows, void* own, int lane) {
    char* first = (char*)own - lane * BYTES + lane * 16;
#pragma unroll
    for (int at = 0; at < 32 * BYTES; at += 512)
        if (at + 512 <= 32 * BYTES || at + lane * 16 < 32 * BYTES)
            store_bytes(first + at, true,
                        *(const Words<16>*)(rows + in_shared<BYTES, PITCH>(at + lane * 16)));
}

template <int COUNT, class T> DEVICE Words<COUNT * sizeof(T)> load_shared(const T* from) {
    constexpr int BYTES = COUNT * sizeof(T);
    if constexpr (BYTES == 1) return {*(const unsigned char*)from};
    else if constexpr (BYTES == 2) return {*(const unsigned short*)from};
    else return *(const Words<BYTES>*)from;
}

template <class T, class... Floats> DEVICE void store_shared(T* to, Floats... values) {
    constexpr int BYTES = sizeof...(values) * sizeof(T);
    if constexpr (BYTES == 2) *(unsigned short*)to = pack<T>(values...).word[0];
    else *(Words<BYTES>*)to = pack<T>(values...);
}

// Adds up the sums of the threads that are a multiple of LANES apart, always in the same order,
// and writes those of the first `valid` lanes end to end.
template <int THREADS, int LANES, int COUNT>
DEVICE void store_sums(float (&sums)[COUNT], char* memory, float* to, int valid) {
    constexpr int PITCH = COUNT | 1;
    float* table = (float*)memory;
    const int thread = threadIdx.x;
#pragma unroll
    for (int gap = 16; gap >= LANES; gap /= 2)
#pragma unroll
        for (int n = 0; n < COUNT; n++) sums[n] += __shfl_xor_sync(~0u, sums[n], gap);
    __syncthreads();
    for (int n = thread; n < LANES * PITCH; n += THREADS) table[n] = 0.f;
#pragma unroll 1
    for (int first = 0; first < THREADS; first += 32) {
        __syncthreads();
        if (thread >= first && thread < first + LANES)
#pragma unroll
            for (int n = 0; n < COUNT; n++) table[thread % LANES * PITCH + n] += sums[n];
    }
    __syncthreads();
    for (int n = thread; n < (valid < LANES ? valid : LANES) * COUNT; n += THREADS)
        store(to + n, true, table[n / COUNT * PITCH + n % COUNT]);
}

// Operations.

template <class T> DEVICE T maximum(T a, T b) { return a != a || a > b ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a != a || a < b ? a : b; }
template <class T> DEVICE T floor_divide(T a, T b) { return a / b - (a % b != 0 && (a ^ b) < 0); }
template <class T> DEVICE T floor_modulo(T a, T b) { return a - floor_divide(a, b) * b; }

// The hardware flushes subnormal results; squaring reaches them.
DEVICE float coarse_exp(float x) {
    const float root = coarse_exp2(x * 0.7213475204444817f);
    return root * root;
}

// For a divisor of one or more, whose root needs no scaling.
DEVICE float over_positive(float a, float b) {
    const float root = coarse_rsqrt(b);
    return a * root * root;
}
