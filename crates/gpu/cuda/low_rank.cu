// LoRA: each row's update of a product, `up (scale * down x)`. The factors lie as the CPU packs them: see low_rank/mod.rs
// in the kernels crate.

FUNCTION LowRank update_of(const Adapt& a, int row) {
    return a.table.row(a.slots[token_of(a.row_groups, row)], a.num_groups)[group_of(a.row_groups, row)];
}

// A block shrinks one row to 16 of its ranks.
KERNEL(shrink_rows, Adapt, 32 * SHRINK_WARPS, 1) {
    __shared__ f32 of_warp[SHRINK_WARPS][16];
    const LowRank update = update_of(a, blockIdx.x);
    const int first_rank = 16 * blockIdx.y, stride = stride_of(a.width);
    if (first_rank >= update.ranks) return;
    const In<f32> x = a.x.row(blockIdx.x, stride);
    const In<Octet> down = update.down.row(blockIdx.y, 2 * stride);
    f32 sums[16] = {};
#pragma unroll 4
    FOR_SHARE(input, a.width) {
        const Octet weights[2] = {down[2 * input], down[2 * input + 1]};
        const f32 value = x[input];
#pragma unroll
        for (int i = 0; i < 16; i++) sums[i] += value * widen_at(weights[i / 8], i % 8);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const f32 sum = across_lanes<32>(sums[i], Sum());
        if (lane() == 0) of_warp[warp()][i] = sum;
    }
    __syncthreads();  // All warps have left their ranks.
    if (threadIdx.x >= 16) return;
    f32 sum = 0;
    for (int other = 0; other < (int)blockDim.x / 32; other++) sum += of_warp[other][threadIdx.x];
    a.shrunk.row(blockIdx.x, a.most_ranks)[first_rank + threadIdx.x] = sum * update.scales[first_rank + threadIdx.x];
}

// A thread has eight columns of one row. A row with no update gets zeros.
KERNEL(expand_rows, Adapt, 256, 1) {
    const int octet = own_column();
    if (8 * octet >= a.columns) return;
    const LowRank update = update_of(a, blockIdx.x);
    Floats sum = {};
    if (update.ranks) {
        const HalfPanel panel = update.halves[octet / 4];
#pragma unroll 4
        for (int rank = panel.first_rank; rank < panel.end_rank; rank++) {
            const Octet weights = update.up.row(panel.first_line + rank - panel.first_rank, 4)[octet % 4];
            const f32 value = a.shrunk.row(blockIdx.x, a.most_ranks)[rank];
            FOR_EIGHT(i) sum.at[i] += value * widen_at(weights, i);
        }
    }
    a.out.as_writable<Floats>().row(blockIdx.x, a.columns / 8)[octet] = sum;
}
