// What all kernels use.

template <class T> using In = Out<const T>;

// These words are aligned so that they are read in one load.
template <int N> struct alignas(N < 4 ? 4 * N : 16) Words {
    u32 at[N];
};
// An octet is eight f16 values.
typedef Words<4> Octet;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr f32 LOWEST = -3e38f;

FUNCTION int lane() { return threadIdx.x % 32; }
FUNCTION int warp() { return threadIdx.x / 32; }
FUNCTION u32 narrow_pair(f32 low, f32 high) { return narrow(low) | (u32)narrow(high) << 16; }
FUNCTION f32 widen_at(const Octet& octet, int index) { return widen((f16)(octet.at[index / 2] >> index % 2 * 16)); }
// Returns zero, or NaN if the value is not finite.
FUNCTION f32 taint(f32 value) { return value - value; }

struct Sum {
    FUNCTION f32 operator()(f32 a, f32 b) const { return a + b; }
};
struct Largest {
    FUNCTION f32 operator()(f32 a, f32 b) const { return fmaxf(a, b); }
};
struct Least {
    FUNCTION int operator()(int a, int b) const { return min(a, b); }
};

template <int LANES, class T, class Join> FUNCTION T across_lanes(T value, Join join) {
#pragma unroll
    for (int stride = LANES / 2; stride > 0; stride /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, stride));
    return value;
}

// Reduces a value over all threads of a block. It is a barrier, too.
template <class T, class Join> FUNCTION T across_block(T value, Join join) {
    __shared__ T of_warp[32];
    value = across_lanes<32>(value, join);
    __syncthreads();  // The last call's values have been read.
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();  // All warps have written.
    value = of_warp[0];
    for (int other = 1; other < (int)blockDim.x / 32; other++) value = join(value, of_warp[other]);
    return value;
}

// QuaRot's Hadamard rotation multiplies 64 values, of which neighbouring lanes hold N each, by the orthonormal Hadamard
// matrix.
template <int N> FUNCTION void hadamard_rotate(f32 (&values)[N]) {
#pragma unroll
    for (int stride = 1; stride < GROUP; stride *= 2) {
        f32 rotated[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            f32 partner = stride < N ? values[(i ^ stride) % N] : __shfl_xor_sync(ALL_LANES, values[i], stride / N);
            rotated[i] = (lane() * N + i) & stride ? partner - values[i] : partner + values[i];
        }
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = stride == 1 ? rotated[i] / 8 : rotated[i];
    }
}

// `c += a * b` over 32 depths. Any order of them will do, as long as it is the same on both sides.
// By reference, an octet would be read in two loads.
FUNCTION void multiply_octets(f32 (&c)[4], Octet upper, Octet lower, Octet b) {
    mma(c, upper.at[0], lower.at[0], upper.at[1], lower.at[1], b.at[0], b.at[1]);
    mma(c, upper.at[2], lower.at[2], upper.at[3], lower.at[3], b.at[2], b.at[3]);
}
