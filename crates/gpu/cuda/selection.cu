// Finds the best of many values without sorting them. Weights are integers, so no result depends on the order of a sum.
// Every thread of a block must call these, and the block must have two warps or more.

// A key that is the lower the larger the value is.
FUNCTION u32 descending(f32 value) {
    // Adding zero turns -0 into 0.
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? bits : 0x7fffffff - bits;
}

// A value and its index, as one number. The least is the first of the largest values.
FUNCTION u64 ranked(f32 value, int index) { return (u64)descending(value) << 32 | (u32)index; }
FUNCTION int index_of(u64 rank) { return (u32)rank; }
constexpr u64 LAST_RANK = ~0ull;

// Returns the first of `count` items with which their weights add up to `needed`, or the last if they never do. It takes
// the weights of the items before that one from `needed`.
template <class Weigh> FUNCTION int first_reaching(int count, u64& needed, Weigh weigh) {
    __shared__ u64 of_warp[32];
    const int warps = blockDim.x / 32;
    int first = 0;
    // Each round narrows the search to one warp's share.
    while (count > 1) {
        const int share = (count + warps - 1) / warps;
        const int end = min((warp() + 1) * share, count);
        u64 sum = 0;
        for (int index = warp() * share + lane(); index < end; index += 32) sum += weigh(first + index);
        sum = across_lanes<32>(sum, Sum());
        __syncthreads();  // The last round's sums have been read.
        if (lane() == 0) of_warp[warp()] = sum;
        __syncthreads();  // All warps have weighed their shares.
        int passed = 0;
        while ((passed + 1) * share < count && of_warp[passed] < needed) needed -= of_warp[passed++];
        first += passed * share;
        count = min(share, count - passed * share);
    }
    return first;
}

constexpr int DIGIT_BITS = 11;

// The weight of each digit, in two words: shared memory adds 32 bits atomically much faster than 64.
struct Histogram {
    u32 low[1 << DIGIT_BITS], high[1 << DIGIT_BITS];

    FUNCTION void add(int digit, u64 weight) {
        if (!weight) return;
        const u32 before = atomicAdd(&low[digit], (u32)weight);
        const u32 upper = (u32)(weight >> 32) + (before + (u32)weight < before);
        if (upper) atomicAdd(&high[digit], upper);
    }
};

// Radix selection: returns the least key such that the items with keys up to it weigh `needed`. It takes the weights of
// those with lesser keys from `needed`. `visit(count)` calls `count(key, weigh)` for each of a thread's items.
template <class Visit> FUNCTION u32 least_key_reaching(Histogram& histogram, u64& needed, Visit visit) {
    u64 found = 0;
#pragma unroll 1
    for (int unknown = 32; unknown > 0;) {
        const int bits = min(unknown, DIGIT_BITS);
        const int below = unknown - bits;
        __syncthreads();  // The last histogram has been read.
        FOR_SHARE(digit, 1 << bits) histogram.low[digit] = histogram.high[digit] = 0;
        __syncthreads();  // The histogram is empty.
        visit([&](u32 key, auto weigh) {
            if ((u64)key >> unknown == found) histogram.add(key >> below & ((1 << bits) - 1), weigh());
        });
        __syncthreads();  // The histogram is full.
        auto weight_of = [&](int digit) { return (u64)histogram.high[digit] << 32 | histogram.low[digit]; };
        found = found << bits | first_reaching(1 << bits, needed, weight_of);
        unknown = below;
    }
    return found;
}
