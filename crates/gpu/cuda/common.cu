// What all kernels use.

template <class T> using In = Out<const T>;

// These words are aligned so that they are read in one load.
template <int N> struct alignas(N < 4 ? 4 * N : 16) Words {
    u32 at[N];
};
// An octet is eight f16 values.
typedef Words<4> Octet;

struct alignas(8) Pair {
    f32 first, second;
};
// A thread's eight neighbouring values of a row, which are read in two loads.
struct alignas(16) Floats {
    f32 at[8];
};

#define FOR_EIGHT(i) _Pragma("unroll") for (int i = 0; i < 8; i++)
// The threads of a block take turns.
#define FOR_SHARE(index, end) for (int index = threadIdx.x; index < (end); index += blockDim.x)

constexpr u32 ALL_LANES = 0xffffffff;
constexpr f32 LOWEST = -3e38f;

FUNCTION int lane() { return threadIdx.x % 32; }
FUNCTION int warp() { return threadIdx.x / 32; }
// The values from one row of activations to the next. What lies past its width is unspecified.
FUNCTION int stride_of(int width) { return (width + GROUP - 1) / GROUP * GROUP; }
FUNCTION u32 narrow_pair(f32 low, f32 high) { return narrow(low) | (u32)narrow(high) << 16; }
FUNCTION f32 widen_at(const Octet& octet, int index) { return widen((f16)(octet.at[index / 2] >> index % 2 * 16)); }
// Returns zero, or NaN if the value is not finite.
FUNCTION f32 taint(f32 value) { return value - value; }
// Keeps a value within bounds. NaN stays NaN.
FUNCTION f32 bounded(f32 value, f32 low, f32 high) { return value < low ? low : value > high ? high : value; }
FUNCTION f32 sigmoid(f32 x) { return __fdividef(1.0f, 1 + __expf(-x)); }
FUNCTION f32 gelu_tanh(f32 x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
FUNCTION f32 soft_cap(f32 x, f32 cap) { return cap * tanhf(__fdividef(x, cap)); }

// Returns the power of two that divides `size` into `2^exponent` to twice that, or NaN if it is not finite.
FUNCTION f32 power_for(f32 size, int exponent) {
    return __uint_as_float((max(__float_as_uint(size) >> 23, 32u) - exponent) << 23) + taint(size);
}

struct Sum {
    template <class T> FUNCTION T operator()(T a, T b) const { return a + b; }
};
struct Largest {
    FUNCTION f32 operator()(f32 a, f32 b) const { return fmaxf(a, b); }
};
struct Least {
    FUNCTION u64 operator()(u64 a, u64 b) const { return a < b ? a : b; }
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
#pragma unroll 8
    for (int other = 1; other < (int)blockDim.x / 32; other++) value = join(value, of_warp[other]);
    return value;
}

// QuaRot's Hadamard rotation multiplies SIZE values, of which neighbouring lanes hold N each, by the orthonormal
// Hadamard matrix.
template <int SIZE, int N> FUNCTION void hadamard_rotate(f32 (&values)[N]) {
    static_assert(SIZE == 32 || SIZE == 64);
    constexpr f32 FACTOR = SIZE == 64 ? 0.125f : 0.17677670f;
#pragma unroll
    for (int stride = 1; stride < SIZE; stride *= 2) {
        f32 rotated[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            f32 partner = stride < N ? values[(i ^ stride) % N] : __shfl_xor_sync(ALL_LANES, values[i], stride / N);
            rotated[i] = (lane() * N + i) & stride ? partner - values[i] : partner + values[i];
        }
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = stride == 1 ? rotated[i] * FACTOR : rotated[i];
    }
}

// `c += a * b` over 32 depths. Any order of them will do, as long as it is the same on both sides.
// By reference, an octet would be read in two loads.
FUNCTION void multiply_octets(f32 (&c)[4], Octet upper, Octet lower, Octet b) {
    mma(c, upper.at[0], lower.at[0], upper.at[1], lower.at[1], b.at[0], b.at[1]);
    mma(c, upper.at[2], lower.at[2], upper.at[3], lower.at[3], b.at[2], b.at[3]);
}
