// Paged attention. A layer's cache is `[block, KV head, keys then values]` in f16, with heads padded to `dim`. Keys and
// values lie in the order in which lanes hand them to the tensor cores, so no shared memory and no barrier is needed.

FUNCTION int key_place(int token, int i, int dim) {
    return ((token / 8 * (dim / 32) + i / 32) * 32 + token % 8 * 4 + i % 32 / 8) * 8 + i % 8;
}

FUNCTION int value_place(int token, int i, int dim) {
    return BLOCK_TOKENS * dim + (i / 16 * 32 + i % 8 * 4 + token % 8 / 2) * 8 + i % 16 / 8 * 4 + token / 8 * 2 + token % 2;
}

// Narrows a value to f16, clamped to its finite range. NaN stays NaN.
FUNCTION f16 saturate(f32 value) { return narrow(value > 65504 ? 65504.0f : value < -65504 ? -65504.0f : value); }

// A warp applies QK-norm and RoPE to one head of one row: a query for `attend`, or a key, which it caches with its
// value.
KERNEL(rotate_heads, Rotate, 32 * HEAD_WARPS, 1) {
    const int head = blockIdx.y * HEAD_WARPS + warp(), kv_head = head - a.query_heads;
    if (kv_head >= a.kv_heads) return;
    const Token token = a.tokens[blockIdx.x];
    const In<f32> x = a.qkv.row(blockIdx.x, (a.query_heads + 2 * a.kv_heads) * a.head_dim) + head * a.head_dim;
    const In<f32> weight = kv_head < 0 ? a.query_norm : a.key_norm, values = x + a.kv_heads * a.head_dim;
    f32 squares = 0, spoiled = 0;
    for (int i = lane(); i < a.head_dim; i += 32) {
        squares += x[i] * x[i];
        // Stale values are multiplied by zero, and so must be finite. A bad one shows in its key instead.
        if (kv_head >= 0) spoiled += taint(values[i]);
    }
    const f32 scale = 1 / sqrtf(across_lanes<32>(squares, Sum()) / a.head_dim + a.epsilon);
    spoiled = across_lanes<32>(spoiled, Sum());
    auto normed = [&](int i) { return weight ? x[i] * scale * weight[i] : x[i]; };

    for (int i = lane(); i < a.dim; i += 32) {
        f32 value = i < a.head_dim ? normed(i) : 0.0f;
        if (i < 2 * a.rope_pairs) {
            f32 sine, cosine;
            sincosf(token.position * a.frequencies[i % a.rope_pairs], &sine, &cosine);
            const f32 partner = i < a.rope_pairs ? -normed(i + a.rope_pairs) : normed(i - a.rope_pairs);
            value = a.rotary_scale * (value * cosine + partner * sine);
        }
        const f16 half = saturate(value + taint(value) + spoiled);
        if (kv_head < 0) {
            a.queries.row(blockIdx.x * a.query_heads + head, a.dim)[i] = half;
        } else {
            const Out<f16> block = a.cache.row(token.block * a.kv_heads + kv_head, 2 * BLOCK_TOKENS * a.dim);
            block[key_place(token.position % BLOCK_TOKENS, i, a.dim)] = half;
            block[value_place(token.position % BLOCK_TOKENS, i, a.dim)] = saturate(i < a.head_dim && spoiled == 0 ? values[i] : 0.0f);
        }
    }
}

// A warp takes up to 16 queries of one KV head through a span of blocks, with an online softmax, and leaves a part for
// each: `VALUES` of its weighted values, then its highest score and its weights' total. A prompt has many tasks because it
// has many queries, and a decode step because its positions are split.
template <int DIM, int VALUES> FUNCTION void attend(const Attend& a) {
    const WarpTask task = a.tasks[blockIdx.x * HEAD_WARPS + warp()];
    if (task.first_query == task.end_query) return;
    const int kv_head = blockIdx.y, line = lane() / 4, quarter = lane() % 4;

    Octet queries[2][DIM / 32];
    int first_seen[2], end_seen[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const int query = min(task.first_query + line + 8 * side, task.end_query - 1), row = query / a.group;
        const In<Octet> octets = a.queries.row((row * a.kv_heads + kv_head) * a.group + query % a.group, DIM / 8);
#pragma unroll
        for (int j = 0; j < DIM / 32; j++) queries[side][j] = octets[4 * j + quarter];
        first_seen[side] = a.tokens[row].first_seen;
        end_seen[side] = a.tokens[row].end_seen;
    }

    f32 sums[VALUES / 8][4] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    for (int block = task.first_block; block < task.end_block; block++) {
        const In<Octet> keys = a.cache.row(a.tables[task.table + block] * a.kv_heads + kv_head, 4 * DIM) + lane();
        const In<Octet> values = keys + 2 * DIM + (int)blockIdx.z * 2 * VALUES;
        f32 scores[2][4] = {};
#pragma unroll
        for (int j = 0; j < DIM / 16; j++) {
            multiply_octets(scores[j % 2], queries[0][j / 2], queries[1][j / 2], keys[j % 2 * DIM + j / 2 * 32]);
        }

        u32 weights[2][2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            f32 own[4], peak = peaks[side];
            bool is_seen[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int position = block * BLOCK_TOKENS + i / 2 * 8 + 2 * quarter + i % 2;
                is_seen[i] = first_seen[side] <= position && position < end_seen[side];
                own[i] = scores[i / 2][2 * side + i % 2] * a.score_scale;
                if (a.score_cap > 0) own[i] = a.score_cap * tanhf(own[i] / a.score_cap);
                if (is_seen[i]) peak = fmaxf(peak, own[i]);
            }
            peak = across_lanes<4>(peak, Largest());
            const f32 shrink = __expf(peaks[side] - peak);
#pragma unroll
            for (int i = 0; i < 4; i++) own[i] = is_seen[i] ? __expf(own[i] - peak) : 0.0f;
            peaks[side] = peak;
            totals[side] = totals[side] * shrink + (own[0] + own[1]) + (own[2] + own[3]);
            weights[side][0] = narrow_pair(own[0], own[1]);
            weights[side][1] = narrow_pair(own[2], own[3]);
#pragma unroll
            for (int j = 0; j < VALUES / 4; j++) sums[j / 2][2 * side + j % 2] *= shrink;
        }

#pragma unroll
        for (int j = 0; j < VALUES / 16; j++) {
            const Octet two = values[32 * j];
            mma(sums[2 * j], weights[0][0], weights[1][0], weights[0][1], weights[1][1], two.at[0], two.at[1]);
            mma(sums[2 * j + 1], weights[0][0], weights[1][0], weights[0][1], weights[1][1], two.at[2], two.at[3]);
        }
    }

#pragma unroll
    for (int side = 0; side < 2; side++) {
        const f32 total = across_lanes<4>(totals[side], Sum());
        const int query = task.first_query + line + 8 * side;
        if (query >= task.end_query) continue;
        const Token token = a.tokens[query / a.group];
        const int index = token.first_part + query % a.group * token.spans + task.span;
        const Out<f32> part = a.parts.row(index * a.kv_heads + kv_head, DIM + 2);
#pragma unroll
        for (int j = 0; j < VALUES / 4; j++) {
            part[(int)blockIdx.z * VALUES + j / 2 * 8 + 2 * quarter + j % 2] = sums[j / 2][2 * side + j % 2];
        }
        if (quarter == 0 && blockIdx.z == 0) {
            part[DIM] = peaks[side];
            part[DIM + 1] = total;
        }
    }
}

KERNEL(attend_32, Attend, 32 * HEAD_WARPS, 1) { attend<32, 32>(a); }
KERNEL(attend_64, Attend, 32 * HEAD_WARPS, 1) { attend<64, 64>(a); }
KERNEL(attend_96, Attend, 32 * HEAD_WARPS, 1) { attend<96, 96>(a); }
KERNEL(attend_128, Attend, 32 * HEAD_WARPS, 1) { attend<128, 128>(a); }
// All the values of a head of 256 would not fit in registers.
KERNEL(attend_256, Attend, 32 * HEAD_WARPS, 1) { attend<256, MOST_VALUES>(a); }

// A warp joins the parts of one head of one row, as flash-decoding does. Each lane weighs one of them.
KERNEL(merge_parts, Merge, 32 * HEAD_WARPS, 1) {
    const int head = blockIdx.y * HEAD_WARPS + warp();
    if (head >= a.kv_heads * a.group) return;
    const Token token = a.tokens[blockIdx.x];
    auto part = [&](int span) {
        return a.parts.row((token.first_part + head % a.group * token.spans + span) * a.kv_heads + head / a.group, a.dim + 2);
    };
    const bool has_part = lane() < token.spans;
    const f32 peak = has_part ? part(lane())[a.dim] : LOWEST;
    f32 weight = expf(peak - across_lanes<32>(peak, Largest()));
    weight /= across_lanes<32>(has_part ? weight * part(lane())[a.dim + 1] : 0.0f, Sum());
    for (int i = lane(); i < a.dim; i += 32) {
        f32 sum = 0;
#pragma unroll 4
        for (int span = 0; span < token.spans; span++) sum += __shfl_sync(ALL_LANES, weight, span) * part(span)[i];
        if (i < a.head_dim) a.out.row(blockIdx.x * a.kv_heads * a.group + head, a.head_dim)[i] = sum;
    }
}
