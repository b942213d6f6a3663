// Products with a matrix. Its codes are `[out_features, in_features]`, in 16 bits (f16), 8 or 4, and both sizes are
// padded to 64. A weight is its code's level, times its column's scale, and for integers times that of its group of 64
// depths. Four lanes read a group, as two octets each.

template <int BITS> FUNCTION int octet_index(int quarter, int half) {
    return BITS == 16 ? 4 * half + quarter : 2 * quarter + half;
}

template <int BITS> FUNCTION Words<BITS / 2> load_quarter(In<u32> codes, int column, int groups, int group, int quarter) {
    const In<u32> words = codes.row(column, groups * 2 * BITS) + group * 2 * BITS;
    if constexpr (BITS == 16) {
        const Octet low = words.as<Octet>()[quarter], high = words.as<Octet>()[4 + quarter];
        return {{low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2], high.at[3]}};
    } else {
        return words.as<Words<BITS / 2>>()[quarter];
    }
}

// Maps four int4 codes to the int8 codes of their levels.
FUNCTION u32 look_up(u32 nibbles) {
    const u32 low = __byte_perm(LEVELS_0, LEVELS_1, nibbles & 0x7777), high = __byte_perm(LEVELS_2, LEVELS_3, nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

template <int BITS> FUNCTION Octet levels(const Words<BITS / 2>& codes, int half) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (BITS == 16) {
            octet.at[i] = codes.at[4 * half + i];
        } else {
            u32 bytes;
            if constexpr (BITS == 8) bytes = codes.at[2 * half + i / 2];
            if constexpr (BITS == 4) bytes = look_up(codes.at[half] >> i / 2 * 16);
            // Below the byte 0x64, a code is the f16 1024 + code. Its level is 1152 less.
            octet.at[i] = subtract_pairs(__byte_perm(bytes, 0x64, i % 2 ? 0x4342 : 0x4140), 0x64806480);
        }
    }
    return octet;
}

template <int BITS> FUNCTION f32 group_scale(In<f16> scales, int column, int groups, int group) {
    return BITS == 16 ? 1.0f : widen(scales.row(column, groups)[group]);
}

FUNCTION f32 activate(f32 x, int activation, f32 cap) {
    switch (activation) {
        case SILU: return x / (1 + expf(-x));
        case GELU: return 0.5f * x * (1 + erff(0.70710678f * x));
        case GELU_TANH: return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case RELU: return x < 0 ? 0.0f : x;
        case TANH: return cap * tanhf(x / cap);
        default: return x;
    }
}

// Scales, biases, activates and stores the sums of `column` and `column + 32`, which in a gated matrix belong together.
FUNCTION void store_pair(const Product& a, int row, int column, f32 low, f32 high) {
    f32 values[2] = {low, high};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int at = column + 32 * i;
        values[i] = values[i] * a.column_scales[at] * a.row_scales[row] + (a.bias ? a.bias[at] : 0.0f);
    }
    const Out<f32> out = a.out.row(row, a.width);
    if (a.is_gated) {
        const int at = column / 64 * 32 + column % 32;
        if (at < a.width) out[at] = activate(values[0], a.activation, a.cap) * values[1];
        return;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int at = column + 32 * i;
        if (at < a.width) out[at] = activate(values[i], a.activation, a.cap) + (a.adds ? out[at] : 0.0f);
    }
}

// A block multiplies 16 columns by one or two tiles of 8 rows, and its warps divide the depth. Weights go from memory
// straight into the tensor cores. The loop has no branch, so all of a round's loads are under way at once.
template <int BITS, int TILES> FUNCTION void multiply_tiles(const Product& a, f32 (&of_warp)[PRODUCT_WARPS][16][17]) {
    constexpr int ROUND = BITS == 4 ? 4 : 2;
    const int first_row = blockIdx.x * 16, first_column = blockIdx.y / 4 * 64 + blockIdx.y % 4 * 8;
    const int line = lane() / 4, quarter = lane() % 4;
    f32 sums[TILES][4] = {};
    for (int first = warp() * ROUND; first < a.groups; first += PRODUCT_WARPS * ROUND) {
        Words<BITS / 2> codes[ROUND][2];
        f32 scales[ROUND][2];
#pragma unroll
        for (int i = 0; i < 2 * ROUND; i++) {
            const int group = min(first + i / 2, a.groups - 1), column = first_column + line + i % 2 * 32;
            codes[i / 2][i % 2] = load_quarter<BITS>(a.codes, column, a.groups, group, quarter);
            const f32 scale = group_scale<BITS>(a.group_scales, column, a.groups, group);
            scales[i / 2][i % 2] = first + i / 2 < a.groups ? scale : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < ROUND; i++) {
            f32 of_group[TILES][4] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Octet upper = levels<BITS>(codes[i][0], half), lower = levels<BITS>(codes[i][1], half);
                const int octet = 8 * min(first + i, a.groups - 1) + octet_index<BITS>(quarter, half);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    const int row = min(first_row + 8 * tile + line, a.rows - 1);
                    multiply_octets(of_group[tile], upper, lower, a.x.row(row, 8 * a.groups)[octet]);
                }
            }
#pragma unroll
            for (int j = 0; j < 4 * TILES; j++) sums[j / 4][j % 4] += of_group[j / 4][j % 4] * scales[i][j % 4 / 2];
        }
    }
#pragma unroll
    for (int j = 0; j < 4 * TILES; j++) of_warp[warp()][j / 4 * 8 + 2 * quarter + j % 2][line + j % 4 / 2 * 8] = sums[j / 4][j % 4];
    __syncthreads();  // All warps have left their sums.

    const int row = threadIdx.x / 8, column = threadIdx.x % 8;
    if (row >= min(16, a.rows - first_row)) return;
    f32 low = 0, high = 0;
#pragma unroll
    for (int other = 0; other < PRODUCT_WARPS; other++) {
        low += of_warp[other][row][column];
        high += of_warp[other][row][column + 8];
    }
    store_pair(a, first_row + row, first_column + column, low, high);
}

template <int BITS> FUNCTION void multiply(const Product& a) {
    __shared__ f32 of_warp[PRODUCT_WARPS][16][17];
    if (a.rows - (int)blockIdx.x * 16 > 8) multiply_tiles<BITS, 2>(a, of_warp);
    else multiply_tiles<BITS, 1>(a, of_warp);
}

KERNEL(multiply_f16, Product, 32 * PRODUCT_WARPS, 3) { multiply<16>(a); }
KERNEL(multiply_int8, Product, 32 * PRODUCT_WARPS, 3) { multiply<8>(a); }
KERNEL(multiply_int4, Product, 32 * PRODUCT_WARPS, 3) { multiply<4>(a); }

// Finishes what cuBLAS has left in `sums`.
KERNEL(store_sums, Product, 256, 1) {
    const int pair = blockIdx.y * blockDim.x + threadIdx.x, column = pair / 32 * 64 + pair % 32;
    if (column >= a.columns) return;
    const In<f32> sums = a.sums.row(blockIdx.x, a.columns);
    store_pair(a, blockIdx.x, a.first_column + column, sums[column], sums[column + 32]);
}

// Writes integer weights as f16, for cuBLAS. A block has a column.
template <int BITS> FUNCTION void expand(const Expand& a) {
    const int column = a.first_column + blockIdx.x;
    for (int index = threadIdx.x; index < 4 * a.groups; index += blockDim.x) {
        const Words<BITS / 2> codes = load_quarter<BITS>(a.codes, column, a.groups, index / 4, index % 4);
        const f32 scale = group_scale<BITS>(a.group_scales, column, a.groups, index / 4);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Octet octet = levels<BITS>(codes, half);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                octet.at[i] = narrow_pair(scale * widen_at(octet, 2 * i), scale * widen_at(octet, 2 * i + 1));
            }
            a.out.row(blockIdx.x, 8 * a.groups)[2 * index + half] = octet;
        }
    }
}

KERNEL(expand_int8, Expand, 128, 1) { expand<8>(a); }
KERNEL(expand_int4, Expand, 128, 1) { expand<4>(a); }

// Reads a column into a row, as the checkpoint had it. Lanes past the end only take part in the Hadamard rotation.
template <int BITS> FUNCTION void embed(const Embed& a) {
    const int column = a.ids[blockIdx.x], index = blockIdx.y * blockDim.x + threadIdx.x;
    const int group = min(index / 4, a.groups - 1), quarter = index % 4;
    const Words<BITS / 2> codes = load_quarter<BITS>(a.codes, column, a.groups, group, quarter);
    const f32 scale = group_scale<BITS>(a.group_scales, column, a.groups, group) * a.column_scales[column];
    const Octet octets[2] = {levels<BITS>(codes, 0), levels<BITS>(codes, 1)};
    f32 values[16];
#pragma unroll
    for (int i = 0; i < 16; i++) values[i] = scale * widen_at(octets[i / 8], i % 8);
    if (BITS != 16) hadamard_rotate(values);
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int depth = index / 4 * GROUP + 8 * octet_index<BITS>(quarter, i / 8) + i % 8;
        if (depth < a.hidden_size) a.out.row(blockIdx.x, a.hidden_size)[depth] = BITS == 16 ? values[i] : values[i] * a.factors[depth];
    }
}

KERNEL(embed_f16, Embed, 32, 1) { embed<16>(a); }
KERNEL(embed_int8, Embed, 32, 1) { embed<8>(a); }
KERNEL(embed_int4, Embed, 32, 1) { embed<4>(a); }
