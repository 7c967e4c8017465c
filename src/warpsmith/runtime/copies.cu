// Copies up to sixteen spans of bytes in one launch.
//
// Each span starts with a block of its own, and a block takes `SHARE` bytes of it. The host defines
// SHARE, a multiple of 16, and THREADS.

#ifndef ON_HOST
#define DEVICE static __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#endif

struct alignas(16) Wide { unsigned long long halves[2]; };

// All of a thread's loads are issued before its first store.
template <typename Unit>
DEVICE void copy_as(const char *from, char *to, int bytes) {
    constexpr int RUN = 4;
    const int units = bytes / sizeof(Unit);
    for (int start = threadIdx.x; start < units; start += RUN * THREADS) {
        Unit held[RUN];
        for (int n = 0; n < RUN; ++n)
            if (start + n * THREADS < units) held[n] = ((const Unit *)from)[start + n * THREADS];
        for (int n = 0; n < RUN; ++n)
            if (start + n * THREADS < units) ((Unit *)to)[start + n * THREADS] = held[n];
    }
    const int last = units * sizeof(Unit) + threadIdx.x;
    if (last < bytes) to[last] = from[last];
}

#define FURTHER(DO) \
    DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15)
#define SPAN(n) const char *from##n, char *to##n, long long bytes##n
#define FURTHER_SPAN(n) , SPAN(n)
#define FIND(n)                                                              \
    if (at >= 0) from = from##n + at, to = to##n + at, left = bytes##n - at; \
    at -= (bytes##n + SHARE - 1) / SHARE * SHARE;

KERNEL(THREADS, 4) copy_spans(SPAN(0) FURTHER(FURTHER_SPAN)) {
    long long at = (long long)blockIdx.x * SHARE, left = 0;
    const char *from = nullptr;
    char *to = nullptr;
    FIND(0) FURTHER(FIND)
    const int bytes = left < SHARE ? left : SHARE;
    const unsigned long long places = (unsigned long long)from | (unsigned long long)to;
    if (places % 16 == 0) copy_as<Wide>(from, to, bytes);
    else if (places % 4 == 0) copy_as<int>(from, to, bytes);
    else if (places % 2 == 0) copy_as<short>(from, to, bytes);
    else copy_as<char>(from, to, bytes);
}
