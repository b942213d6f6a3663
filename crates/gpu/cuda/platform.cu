// All that only a GPU understands. The emulator has a twin of each thing here, and shares every other file.
#ifndef EMULATED

typedef float f32;
typedef double f64;
typedef int i32;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short f16;

#define FUNCTION __device__ __forceinline__
// So many blocks of so many threads must fit on a multiprocessor.
#define KERNEL(name, Arguments, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Arguments a)

template <class T> struct Out {
    T* items;

    FUNCTION explicit operator bool() const { return items; }
    FUNCTION T& operator[](int index) const {
        // Otherwise a pointer that was itself read from memory would take the slower generic loads.
        __builtin_assume(__isGlobal(items));
        return items[index];
    }
    FUNCTION Out operator+(int count) const { return {items + count}; }
    FUNCTION Out row(int index, int width) const { return {items + (long long)index * width}; }
    template <class U> FUNCTION Out<const U> as() const { return {(const U*)items}; }
    template <class U> FUNCTION Out<U> as_writable() const { return {(U*)items}; }
};

// Asks for the line of 128 bytes that has this item to be brought to the L2 cache.
FUNCTION void prefetch(const f16& item) { asm volatile("prefetch.L2 [%0];" : : "l"(&item)); }

FUNCTION f16 narrow(f32 value) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

FUNCTION f32 widen(f16 half) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

FUNCTION u32 multiply_add_pairs(u32 pair, u32 factors, u32 terms) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(terms));
    return pair;
}

FUNCTION u32 subtract_pairs(u32 from, u32 what) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(from) : "r"(what));
    return from;
}

// A warp's tensor-core product, `c[16][8] += a[16][16] * b[16][8]`. With `g = lane / 4` and `k = lane % 4 * 2`, a lane
// gives pairs of f16 that begin at a[g][k], a[g + 8][k], a[g][k + 8], a[g + 8][k + 8], b[k][g] and b[k + 8][g], and holds
// c[g][k], c[g][k + 1], c[g + 8][k] and c[g + 8][k + 1].
FUNCTION void mma(f32 (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
                 "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

#endif
