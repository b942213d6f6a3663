// Products in which weights go from memory straight into the tensor cores.

// Scales, biases, activates and stores the sums of `column` and `column + 32`, which in a gated matrix belong together.
FUNCTION void store_pair(const Product& a, const Weights& weights, int row, int column, f32 low, f32 high) {
    f32 values[2] = {low, high};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int at = column + 32 * i;
        values[i] *= weights.column_scales[at];
        values[i] = values[i] * row_scale(a.row_scales, row) + (weights.bias ? weights.bias[at] : 0.0f);
        if (a.updates) values[i] += a.updates.row(row, a.columns)[weights.first_column + at];
    }
    const f32 up = gated_value(a.epilogue, values[1]);
    activate(a.epilogue, values);
    const Out<f32> out = a.out.row(row, stride_of(a.width));
    column += weights.first_column;
    if (a.epilogue.is_gated) {
        const int at = column / 64 * 32 + column % 32;
        if (at < a.width) out[at] = values[0] * up;
        return;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int at = column + 32 * i;
        if (at < a.width) out[at] = values[i] + (a.adds ? out[at] : 0.0f);
    }
}

typedef f32 WarpSums[PRODUCT_WARPS][LOW_TILE][17];

// A block multiplies 16 columns by one or two times 8 rows, and its warps divide the depth. The loop has no branch, so
// all of a round's loads are under way at once.
template <int CODING, int EIGHTS> FUNCTION void multiply_eights(const Product& a, const Weights& weights, Tile tile, WarpSums& of_warp) {
    constexpr int ROUND = CODING == NIBBLES ? 4 : 2;
    const int first_column = blockIdx.y / 4 * 64 + blockIdx.y % 4 * 8, groups = weights.groups;
    const int line = lane() / 4, quarter = lane() % 4;
    f32 sums[EIGHTS][4] = {};
    for (int first = warp() * ROUND; first < groups; first += PRODUCT_WARPS * ROUND) {
        Quarter<CODING> loaded[ROUND][2];
#pragma unroll
        for (int i = 0; i < 2 * ROUND; i++) {
            loaded[i / 2][i % 2] = load_quarter<CODING>(weights, first_column + line + i % 2 * 32, min(first + i / 2, groups - 1), quarter);
        }
#pragma unroll
        for (int i = 0; i < ROUND; i++) {
            f32 of_group[EIGHTS][4] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Octet upper = decode(weights, loaded[i][0], half), lower = decode(weights, loaded[i][1], half);
                const int octet = 8 * min(first + i, groups - 1) + octet_index<CODING>(quarter, half);
#pragma unroll
                for (int eight = 0; eight < EIGHTS; eight++) {
                    const int row = min(tile.first_row + 8 * eight + line, tile.end_row - 1);
                    multiply_octets(of_group[eight], upper, lower, a.x.row(row, 8 * groups)[octet]);
                }
            }
            // Past the end, the last group was multiplied again.
            const f32 counts = first + i < groups ? 1.0f : 0.0f;
#pragma unroll
            for (int j = 0; j < 4 * EIGHTS; j++) sums[j / 4][j % 4] += counts * of_group[j / 4][j % 4];
        }
    }
#pragma unroll
    for (int j = 0; j < 4 * EIGHTS; j++) of_warp[warp()][j / 4 * 8 + 2 * quarter + j % 2][line + j % 4 / 2 * 8] = sums[j / 4][j % 4];
    __syncthreads();  // All warps have left their sums.

    const int row = threadIdx.x / 8, column = threadIdx.x % 8;
    if (tile.first_row + row >= tile.end_row) return;
    f32 low = 0, high = 0;
#pragma unroll
    for (int other = 0; other < PRODUCT_WARPS; other++) {
        low += of_warp[other][row][column];
        high += of_warp[other][row][column + 8];
    }
    store_pair(a, weights, tile.first_row + row, first_column + column, low, high);
}

template <int CODING> FUNCTION void multiply_low_tile(const Product& a, const Weights& weights, Tile tile) {
    __shared__ WarpSums of_warp;
    if (tile.end_row - tile.first_row > 8) multiply_eights<CODING, 2>(a, weights, tile, of_warp);
    else multiply_eights<CODING, 1>(a, weights, tile, of_warp);
}

// For the many rows of a prompt. A warp takes 32 columns and 64 rows through the whole depth, so it reads and decodes
// each weight once for all of those rows. The warps of a block find each other's rows in the L1 cache.
template <int CODING> FUNCTION void multiply_tall_tile(const Product& a, const Weights& weights, Tile tile) {
    constexpr int EIGHTS = TALL_TILE / 8;
    __shared__ f32 of_warp[TALL_WARPS][TALL_TILE][33];
    const int share = blockIdx.y * TALL_WARPS + warp(), first_column = share / 2 * 64 + share % 2 * 16;
    if (first_column >= weights.columns) return;
    const int line = lane() / 4, quarter = lane() % 4;
    f32 sums[2][EIGHTS][4] = {};
    for (int group = 0; group < weights.groups; group++) {
        Quarter<CODING> loaded[4];
#pragma unroll
        for (int i = 0; i < 4; i++) loaded[i] = load_quarter<CODING>(weights, first_column + i / 2 * 8 + line + i % 2 * 32, group, quarter);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Octet decoded[4];
#pragma unroll
            for (int i = 0; i < 4; i++) decoded[i] = decode(weights, loaded[i], half);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight++) {
                const int row = min(tile.first_row + 8 * eight + line, tile.end_row - 1);
                const Octet x = a.x.row(row, 8 * weights.groups)[8 * group + octet_index<CODING>(quarter, half)];
                multiply_octets(sums[0][eight], decoded[0], decoded[1], x);
                multiply_octets(sums[1][eight], decoded[2], decoded[3], x);
            }
        }
    }
#pragma unroll
    for (int j = 0; j < 8 * EIGHTS; j++) {
        const int side = j / (4 * EIGHTS), eight = j / 4 % EIGHTS;
        of_warp[warp()][8 * eight + 2 * quarter + j % 2][8 * side + line + j % 4 / 2 * 16] = sums[side][eight][j % 4];
    }
    __syncwarp();  // All lanes have left their sums.
    const int column = lane() % 16;
    for (int row = lane() / 16; row < tile.end_row - tile.first_row; row += 2) {
        store_pair(a, weights, tile.first_row + row, first_column + column, of_warp[warp()][row][column], of_warp[warp()][row][column + 16]);
    }
}

template <int CODING> FUNCTION void multiply(const Product& a) {
    const int first_row = blockIdx.x * LOW_TILE;
    multiply_low_tile<CODING>(a, a.weights, {0, first_row, min(first_row + LOW_TILE, a.rows)});
}

// A block has one tile of one group. The host does not know how many tiles experts have, so some blocks find none.
template <int CODING, bool IS_TALL> FUNCTION void multiply_groups(const Product& a) {
    const Tile tile = a.tiles[blockIdx.x];
    if (tile.first_row == tile.end_row) return;
    const Weights weights = a.table[tile.group];
    if constexpr (IS_TALL) multiply_tall_tile<CODING>(a, weights, tile);
    else if ((int)blockIdx.y * 16 < weights.columns) multiply_low_tile<CODING>(a, weights, tile);
}

#define PRODUCT_KERNELS(name, CODING)                                                                     \
    KERNEL(multiply_##name, Product, 32 * PRODUCT_WARPS, CODING == F16 ? 3 : 2) { multiply<CODING>(a); }  \
    KERNEL(low_groups_##name, Product, 32 * PRODUCT_WARPS, 2) { multiply_groups<CODING, false>(a); }      \
    KERNEL(tall_groups_##name, Product, 32 * TALL_WARPS, 2) { multiply_groups<CODING, true>(a); }

PRODUCT_KERNELS(f16, F16)
PRODUCT_KERNELS(bytes, BYTES)
PRODUCT_KERNELS(e4m3, E4M3)
PRODUCT_KERNELS(nibbles, NIBBLES)
