// How a matrix is read. Its codes are `[out_features, in_features]`, and both sizes are padded to 64. A weight is
//
//     (level(code) * scale + offset) * column_scale
//
// where 16, 32 or 64 depths share an f16 scale and offset, and an f16 weight is its own level. Four lanes read a group
// of 64 depths, as two octets each.

template <int CODING> constexpr int BITS = CODING == F16 ? 16 : CODING == NIBBLES ? 4 : 8;

// What one lane holds of one column's group.
template <int CODING> struct Quarter {
    Words<BITS<CODING> / 2> codes;
    f16 scale, offset;
};

template <int CODING> FUNCTION int octet_index(int quarter, int half) {
    return CODING == F16 ? 4 * half + quarter : 2 * quarter + half;
}

template <int CODING> FUNCTION Quarter<CODING> load_quarter(const Weights& weights, int column, int group, int quarter) {
    constexpr int GROUP_WORDS = 2 * BITS<CODING>;
    const In<u32> words = weights.codes.row(column, weights.groups * GROUP_WORDS) + group * GROUP_WORDS;
    if constexpr (CODING == F16) {
        const Octet low = words.as<Octet>()[quarter], high = words.as<Octet>()[4 + quarter];
        return {{{low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2], high.at[3]}}, 0, 0};
    } else {
        const int scales = 4 * weights.groups >> weights.scale_shift, at = (4 * group + quarter) >> weights.scale_shift;
        const f16 offset = weights.offsets ? weights.offsets.row(column, scales)[at] : 0;
        return {words.as<Words<BITS<CODING> / 2>>()[quarter], weights.scales.row(column, scales)[at], offset};
    }
}

// Maps four nibbles to the bytes of their levels.
FUNCTION u32 look_up(const Weights& weights, u32 nibbles) {
    const u32 low = __byte_perm((u32)weights.low_levels, (u32)(weights.low_levels >> 32), nibbles & 0x7777);
    const u32 high = __byte_perm((u32)weights.high_levels, (u32)(weights.high_levels >> 32), nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

// The f16 levels of the first or the second two of four bytes, each of which stands for itself less 128.
FUNCTION u32 byte_levels(u32 bytes, int pair) {
    // Below the byte 0x64, a code is the f16 1024 + code. Its level is 1152 less.
    return subtract_pairs(__byte_perm(bytes, 0x64, pair ? 0x4342 : 0x4140), 0x64806480);
}

// The same of E4M3 codes. Moved into an f16's place, their bits are a 256th of their values, subnormal ones too.
FUNCTION u32 e4m3_levels(u32 bytes, int pair) {
    const u32 high = __byte_perm(bytes, 0, pair ? 0x3424 : 0x1404);
    return (high & 0x80008000) | (high & 0x7f007f00) >> 1;
}

template <int CODING> FUNCTION Octet levels(const Weights& weights, const Words<BITS<CODING> / 2>& codes, int half) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (CODING == F16) octet.at[i] = codes.at[4 * half + i];
        if constexpr (CODING == BYTES) octet.at[i] = byte_levels(codes.at[2 * half + i / 2], i % 2);
        if constexpr (CODING == E4M3) octet.at[i] = e4m3_levels(codes.at[2 * half + i / 2], i % 2);
        if constexpr (CODING == NIBBLES) octet.at[i] = byte_levels(look_up(weights, codes.at[half] >> i / 2 * 16), i % 2);
    }
    return octet;
}

FUNCTION u32 twice(f16 half) { return half * 0x10001u; }

// Eight weights in f16, but for their column's scale.
template <int CODING> FUNCTION Octet decode(const Weights& weights, const Quarter<CODING>& quarter, int half) {
    Octet octet = levels<CODING>(weights, quarter.codes, half);
    if constexpr (CODING != F16) {
#pragma unroll
        for (int i = 0; i < 4; i++) octet.at[i] = multiply_add_pairs(octet.at[i], twice(quarter.scale), twice(quarter.offset));
    }
    return octet;
}

// Writes quantised weights as f16, for cuBLAS. A block has a column.
template <int CODING> FUNCTION void expand(const Expand& a) {
    FOR_SHARE(index, 4 * a.weights.groups) {
        const Quarter<CODING> quarter = load_quarter<CODING>(a.weights, a.first_column + blockIdx.x, index / 4, index % 4);
#pragma unroll
        for (int half = 0; half < 2; half++) a.out.row(blockIdx.x, 8 * a.weights.groups)[2 * index + half] = decode(a.weights, quarter, half);
    }
}

KERNEL(expand_bytes, Expand, 128, 1) { expand<BYTES>(a); }
KERNEL(expand_e4m3, Expand, 128, 1) { expand<E4M3>(a); }
KERNEL(expand_nibbles, Expand, 128, 1) { expand<NIBBLES>(a); }

// Reads a column into a row, as the checkpoint had it. Lanes past the end only take part in the Hadamard rotation.
template <int CODING> FUNCTION void embed(const Embed& a) {
    const Weights& weights = a.weights;
    const int column = a.ids[blockIdx.x] - weights.first_column, index = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < 0 || column >= weights.columns) return;
    const Quarter<CODING> quarter = load_quarter<CODING>(weights, column, min(index / 4, weights.groups - 1), index % 4);
    const Octet octets[2] = {decode(weights, quarter, 0), decode(weights, quarter, 1)};
    f32 values[16];
#pragma unroll
    for (int i = 0; i < 16; i++) values[i] = weights.column_scales[column] * widen_at(octets[i / 8], i % 8);
    if (weights.factors) hadamard_rotate<GROUP>(values);
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int depth = index / 4 * GROUP + 8 * octet_index<CODING>(index % 4, i / 8) + i % 8;
        if (depth >= a.width) continue;
        const f32 value = weights.factors ? values[i] * weights.factors[depth] : values[i];
        a.out.row(blockIdx.x, stride_of(a.width))[weights.order ? weights.order[depth] : depth] = value;
    }
}

KERNEL(embed_f16, Embed, 32, 1) { embed<F16>(a); }
KERNEL(embed_bytes, Embed, 32, 1) { embed<BYTES>(a); }
KERNEL(embed_e4m3, Embed, 32, 1) { embed<E4M3>(a); }
KERNEL(embed_nibbles, Embed, 32, 1) { embed<NIBBLES>(a); }
