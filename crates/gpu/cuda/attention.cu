// Paged attention, on the cache of kv_cache.cu.

// The share of a softmax's denominator that a head's sink has, when its scores were lessened by `peak`.
FUNCTION f32 sink_weight(const Attend& a, int head, f32 peak) { return a.sinks ? expf(a.sinks[head] - peak) : 0.0f; }

// Stores two neighbouring values of a head's result. They are means of f16 values, so their halves need no scale.
FUNCTION void store_attended(const Attend& a, int row, int head, int i, f32 first, f32 second) {
    const int stride = stride_of(a.out.width), column = head * a.head_dim + i;
    if (i >= a.head_dim) return;
    if (a.out.halves) a.out.halves.row(row, stride / 2)[column / 2] = saturate(first) | (u32)saturate(second) << 16;
    if (!a.out.values) return;
    a.out.values.row(row, stride)[column] = first;
    if (i + 1 < a.head_dim) a.out.values.row(row, stride)[column + 1] = second;
}

FUNCTION void prefetch_entry(In<f16> cache, int index, int len) {
    constexpr int LINE = 64;
#pragma unroll 4
    for (int at = lane() * LINE; at < len; at += 32 * LINE) prefetch(cache.row(index, len)[at]);
}

// A warp takes up to 16 queries of one KV head through a span of blocks, with an online softmax, for up to VALUES of the
// head's dimensions. A prompt has many tasks because it has many queries, and a decode step because its positions are
// split. A split task leaves a part for each query: its weighted values, its highest score and its weights' total.
//
// With a DIM of 0, it takes heads of any size, a position bias and an indexer's selection.
template <int DIM, int VALUES, bool IS_INT8> FUNCTION void attend(const Attend& a) {
    constexpr bool IS_GENERAL = DIM == 0;
    const WarpTask task = a.tasks[blockIdx.x * HEAD_WARPS + warp()];
    if (task.first_query == task.end_query) return;
    const int dim = IS_GENERAL ? a.dim : DIM, first_value = blockIdx.z * VALUES;
    const int kv_head = blockIdx.y, line = lane() / 4, quarter = lane() % 4;

    // A lane has two queries. Past the end, it repeats the last.
    auto query_of = [&](int side) { return min(task.first_query + line + 8 * side, task.end_query - 1); };
    auto row_of = [&](int side) { return query_of(side) / a.group; };
    auto head_of = [&](int side) { return kv_head * a.group + query_of(side) % a.group; };
    In<Octet> octets[2];
    Octet queries[2][IS_GENERAL ? 1 : DIM / 32];
    int first_seen[2], end_seen[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        octets[side] = a.queries.row(row_of(side) * a.kv_heads * a.group + head_of(side), dim / 8) + quarter;
#pragma unroll
        for (int j = 0; j < (IS_GENERAL ? 1 : DIM / 32); j++) queries[side][j] = octets[side][4 * j];
        first_seen[side] = a.tokens[row_of(side)].first_seen;
        end_seen[side] = a.tokens[row_of(side)].end_seen;
    }

    f32 sums[VALUES / 8][4] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    for (int block = task.first_block; block < task.end_block; block++) {
        const Entry<IS_INT8> entry(a.cache, task.table[block] * a.kv_heads + kv_head, dim);
        // The next block is on its way from memory while this one is multiplied.
        if (block + 1 < task.end_block) prefetch_entry(a.cache, task.table[block + 1] * a.kv_heads + kv_head, entry_len(dim, IS_INT8));
        f32 scores[2][4] = {};
        if constexpr (IS_GENERAL) {
#pragma unroll 2
            for (int j = 0; j < dim / 32; j++) {
                const Octet upper = octets[0][4 * j], lower = octets[1][4 * j];
                multiply_octets(scores[0], upper, lower, entry.keys(0, j));
                multiply_octets(scores[1], upper, lower, entry.keys(1, j));
            }
        } else {
#pragma unroll
            for (int j = 0; j < DIM / 16; j++) multiply_octets(scores[j % 2], queries[0][j / 2], queries[1][j / 2], entry.keys(j % 2, j / 2));
        }

        u32 weights[2][2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const bool is_sparse = IS_GENERAL && a.selected && block * BLOCK_TOKENS < end_seen[side];
            const u32 selected = is_sparse ? a.selected.row(row_of(side), a.selected_stride)[block] : ~0u;
            f32 own[4], peak = peaks[side];
            bool is_seen[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int slot = i / 2 * 8 + 2 * quarter + i % 2, position = block * BLOCK_TOKENS + slot;
                is_seen[i] = first_seen[side] <= position && position < end_seen[side] && selected >> slot & 1;
                own[i] = scores[i / 2][2 * side + i % 2] * a.score_scale;
                if (a.score_cap > 0) own[i] = soft_cap(own[i], a.score_cap);
                if (IS_GENERAL && a.position_bias) {
                    const int distance = min(max(position - a.tokens[row_of(side)].position, -BIASED_DISTANCE), BIASED_DISTANCE);
                    own[i] += a.position_bias.row(head_of(side), 2 * BIASED_DISTANCE + 1)[BIASED_DISTANCE + distance];
                }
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
            if (IS_GENERAL && first_value + 16 * j >= dim) continue;
            const Octet two = entry.values(first_value / 16 + j);
            mma(sums[2 * j], weights[0][0], weights[1][0], weights[0][1], weights[1][1], two.at[0], two.at[1]);
            mma(sums[2 * j + 1], weights[0][0], weights[1][0], weights[0][1], weights[1][1], two.at[2], two.at[3]);
        }
    }

#pragma unroll
    for (int side = 0; side < 2; side++) {
        const f32 total = across_lanes<4>(totals[side], Sum());
        if (task.first_query + line + 8 * side >= task.end_query) continue;
        const int row = row_of(side), head = head_of(side), first = first_value + 2 * quarter;
        const Token& token = a.tokens[row];
        if (token.spans == 1) {
            const f32 inverse = 1 / (total + sink_weight(a, head, peaks[side]));
#pragma unroll
            for (int j = 0; j < VALUES / 8; j++) {
                store_attended(a, row, head, first + 8 * j, inverse * sums[j][2 * side], inverse * sums[j][2 * side + 1]);
            }
            continue;
        }
        const int index = token.first_part + head % a.group * token.spans + task.span;
        const Out<Pair> part = a.parts.row(index * a.kv_heads + kv_head, dim / 2 + 1);
#pragma unroll
        for (int j = 0; j < VALUES / 8; j++) {
            if (first + 8 * j < dim) part[(first + 8 * j) / 2] = {sums[j][2 * side], sums[j][2 * side + 1]};
        }
        if (first == 0) part[dim / 2] = {peaks[side], total};
    }
}

KERNEL(attend_32, Attend, 32 * HEAD_WARPS, 1) { attend<32, 32, false>(a); }
KERNEL(attend_64, Attend, 32 * HEAD_WARPS, 1) { attend<64, 64, false>(a); }
KERNEL(attend_96, Attend, 32 * HEAD_WARPS, 1) { attend<96, 96, false>(a); }
KERNEL(attend_128, Attend, 32 * HEAD_WARPS, 1) { attend<128, 128, false>(a); }
// All the values of a head of 256 would not fit in registers.
KERNEL(attend_256, Attend, 32 * HEAD_WARPS, 1) { attend<256, MOST_VALUES, false>(a); }
KERNEL(attend_any, Attend, 32 * HEAD_WARPS, 1) { attend<0, MOST_VALUES, false>(a); }
KERNEL(attend_128_int8, Attend, 32 * HEAD_WARPS, 1) { attend<128, 128, true>(a); }
KERNEL(attend_any_int8, Attend, 32 * HEAD_WARPS, 1) { attend<0, MOST_VALUES, true>(a); }

// A warp joins the parts of one head of one row, as flash-decoding does.
KERNEL(merge_parts, Attend, 32 * HEAD_WARPS, 1) {
    const int head = blockIdx.y * HEAD_WARPS + warp();
    const int first_part = a.tokens[blockIdx.x].first_part, spans = a.tokens[blockIdx.x].spans;
    if (head >= a.kv_heads * a.group || spans == 1) return;
    auto part = [&](int span) { return a.parts.row((first_part + head % a.group * spans + span) * a.kv_heads + head / a.group, a.dim / 2 + 1); };
    auto peak_and_total = [&](int span) { return Pair(part(span)[a.dim / 2]); };
    f32 peak = LOWEST, total = 0;
    for (int span = lane(); span < spans; span += 32) peak = fmaxf(peak, peak_and_total(span).first);
    peak = across_lanes<32>(peak, Largest());
    for (int span = lane(); span < spans; span += 32) total += __expf(peak_and_total(span).first - peak) * peak_and_total(span).second;
    const f32 inverse = 1 / (across_lanes<32>(total, Sum()) + sink_weight(a, head, peak));
    for (int pair = lane(); pair < a.dim / 2; pair += 32) {
        f32 first = 0, second = 0;
#pragma unroll 8
        for (int span = 0; span < spans; span++) {
            const Pair values = part(span)[pair];
            const f32 weight = __expf(peak_and_total(span).first - peak);
            first += weight * values.first;
            second += weight * values.second;
        }
        store_attended(a, blockIdx.x, head, 2 * pair, inverse * first, inverse * second);
    }
}
