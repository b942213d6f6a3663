// Sparse attention's indexer, which decides the positions that each token attends to:
//
//     key[g]   = rope(norm(the mean of the keys of group g))
//     score[g] = Σ over heads of relu(rope(q) · key[g])
//
// A layer's keys are `[block, key, dim]` in f32. A block has its tokens' keys, and then its groups'.

FUNCTION Out<f32> indexer_key(const Index& a, const Token& token, int block, int index) {
    return a.keys.row(token.table[block] * (BLOCK_TOKENS + BLOCK_TOKENS / a.group) + index, a.dim);
}

FUNCTION Out<f32> group_key(const Index& a, const Token& token, int group) {
    const int groups = BLOCK_TOKENS / a.group;
    return indexer_key(a, token, group / groups, BLOCK_TOKENS + group % groups);
}

// A warp rotates one of a row's queries, or caches its key.
KERNEL(index_tokens, Index, 32, 1) {
    __shared__ f32 head[MOST_HEAD_DIM];
    const Token& token = a.tokens[blockIdx.x];
    const bool is_key = (int)blockIdx.y == a.heads;
    const In<f32> x = a.qk.row(blockIdx.x, stride_of((a.heads + 1) * a.dim)) + blockIdx.y * a.dim;
    FOR_SHARE(i, a.dim) head[i] = x[i];
    if (!is_key) norm_and_rotate(head, a.dim, {}, 0, a.angles.row(blockIdx.x, 2 * a.rope_pairs), a.rope_pairs);
    const Out<f32> out = is_key ? indexer_key(a, token, token.position / BLOCK_TOKENS, token.position % BLOCK_TOKENS)
                                : a.queries.row(blockIdx.x * a.heads + blockIdx.y, a.dim);
    FOR_SHARE(i, a.dim) out[i] = head[i];
}

// A warp makes the key of the group that its row completes.
KERNEL(index_groups, Index, 32, 1) {
    __shared__ f32 head[MOST_HEAD_DIM];
    const Token& token = a.tokens[blockIdx.x];
    if ((token.position + 1) % a.group) return;
    const Out<f32> members = indexer_key(a, token, token.position / BLOCK_TOKENS, token.position % BLOCK_TOKENS + 1 - a.group);
    FOR_SHARE(i, a.dim) {
        head[i] = 0;
        for (int member = 0; member < a.group; member++) head[i] += members[member * a.dim + i] / a.group;
    }
    norm_and_rotate(head, a.dim, a.key_norm, a.epsilon, a.group_angles.row(blockIdx.x, 2 * a.rope_pairs), a.rope_pairs);
    FOR_SHARE(i, a.dim) group_key(a, token, token.position / a.group)[i] = head[i];
}

// The keys by which one of the present rows' groups are ranked.
FUNCTION Out<u32> ranking_keys(const Index& a) { return a.scores.row(blockIdx.x, a.selected_stride * (BLOCK_TOKENS / a.group)); }

// A warp scores one row's groups in SCORED_BLOCKS blocks, unless the row will see them all.
KERNEL(score_groups, Index, 32, 1) {
    const int row = a.first_row + blockIdx.x, share = SCORED_BLOCKS * BLOCK_TOKENS / a.group;
    const Token& token = a.tokens[row];
    const int whole_groups = (token.position + 1) / a.group;
    if (whole_groups <= a.budget) return;
    for (int group = blockIdx.y * share; group < min((int)(blockIdx.y + 1) * share, whole_groups); group++) {
        const Out<f32> key = group_key(a, token, group);
        f32 total = 0;
        for (int head = 0; head < a.heads; head++) {
            const Out<f32> query = a.queries.row(row * a.heads + head, a.dim);
            f32 product = 0;
#pragma unroll 8
            for (int i = lane(); i < a.dim; i += 32) product += query[i] * key[i];
            total += fmaxf(across_lanes<32>(product, Sum()), 0);
        }
        if (lane() == 0) ranking_keys(a)[group] = descending(total);
    }
}

// A block gives one row a bit for each position: set in its best groups, and since its last whole one.
KERNEL(select_groups, Index, 256, 1) {
    __shared__ Histogram histogram;
    const int row = a.first_row + blockIdx.x, position = a.tokens[row].position, whole_groups = (position + 1) / a.group;
    const Out<u32> keys = ranking_keys(a);
    const bool is_limited = whole_groups > a.budget;
    u32 last_key = 0;
    int last_tie = 0;
    if (is_limited) {
        u64 needed = a.budget;
        last_key = least_key_reaching(histogram, needed, [&](auto count) {
            FOR_SHARE(group, whole_groups) count(keys[group], [] { return 1; });
        });
        // Of equal groups, the first ones win.
        last_tie = first_reaching(whole_groups, needed, [&](int group) { return keys[group] == last_key; });
    }
    FOR_SHARE(block, position / BLOCK_TOKENS + 1) {
        u32 bits = 0;
        for (int slot = 0; slot < BLOCK_TOKENS; slot++) {
            const int group = (block * BLOCK_TOKENS + slot) / a.group;
            const bool is_ranked = is_limited && group < whole_groups;
            if (!is_ranked || keys[group] < last_key || (keys[group] == last_key && group <= last_tie)) bits |= 1 << slot;
        }
        a.selected.row(row, a.selected_stride)[block] = bits;
    }
}
