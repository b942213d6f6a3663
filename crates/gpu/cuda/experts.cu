// Sends each row to its experts. A pick is one row's choice of one expert.

// Returns the index of the first largest of a warp's `values`, which it marks as taken.
FUNCTION int take_best(f32* values, int count) {
    u64 best = LAST_RANK;
    for (int index = lane(); index < count; index += 32) best = Least()(best, ranked(values[index], index));
    const int index = index_of(across_lanes<32>(best, Least()));
    __syncwarp();  // All lanes have read the values.
    if (lane() == 0) values[index] = __uint_as_float(0xff800000);
    __syncwarp();  // The best has been marked.
    return index;
}

// DeepSeek-V3's limit on groups. A group is as good as its two best experts, and only the best groups' may be chosen.
FUNCTION void keep_best_groups(const Route& a, f32* values) {
    __shared__ f32 of_group[MOST_EXPERTS / 2];
    const int size = a.experts / a.groups;
    for (int group = lane(); group < a.groups; group += 32) {
        f32 best = LOWEST, second = LOWEST;
        for (int member = 0; member < size; member++) {
            const f32 value = values[group * size + member];
            second = fmaxf(second, fminf(best, value));
            best = fmaxf(best, value);
        }
        of_group[group] = best + second;
    }
    __syncwarp();  // All groups have been scored.
    for (int rank = 0; rank < a.active_groups; rank++) take_best(of_group, a.groups);
    for (int expert = lane(); expert < a.experts; expert += 32) {
        const bool is_taken = of_group[expert / size] < LOWEST;
        if (!is_taken) values[expert] = LOWEST;
    }
    __syncwarp();  // The other groups' experts have been ruled out.
}

// A warp picks one row's experts. If a logit is not finite, neither are their weights.
KERNEL(route, Route, 32, 1) {
    __shared__ f32 values[MOST_EXPERTS];
    const In<f32> logits = a.logits.row(blockIdx.x, stride_of(a.experts));
    const Out<Pick> picks = a.picks.row(blockIdx.x, a.active);
    f32 peak = LOWEST, spoiled = 0;
    for (int expert = lane(); expert < a.experts; expert += 32) {
        const f32 logit = logits[expert];
        values[expert] = a.is_sigmoid ? 1 / (1 + expf(-logit)) + (a.choice_bias ? a.choice_bias[expert] : 0.0f) : logit;
        peak = fmaxf(peak, logit);
        spoiled += taint(logit);
    }
    peak = across_lanes<32>(peak, Largest());
    spoiled = across_lanes<32>(spoiled, Sum());
    __syncwarp();  // All experts have their values.
    if (a.active_groups < a.groups) keep_best_groups(a, values);

    auto score = [&](int expert) { return a.is_sigmoid ? 1 / (1 + expf(-logits[expert])) : expf(logits[expert] - peak); };
    f32 total = 0;
    for (int rank = 0; rank < a.active; rank++) {
        const int expert = take_best(values, a.experts);
        if (rank % 32 != lane()) continue;
        picks[rank].expert = expert;
        total += score(expert);
    }
    if (!a.renormalises) {
        total = 0;
        for (int expert = lane(); expert < a.experts; expert += 32) total += score(expert);
    }
    total = across_lanes<32>(total, Sum()) + a.epsilon;
    if (a.is_sigmoid && !a.renormalises) total = 1;
    for (int rank = lane(); rank < a.active; rank += 32) {
        const int expert = picks[rank].expert;
        picks[rank].weight = score(expert) / total * a.scale * (a.expert_scales ? a.expert_scales[expert] : 1.0f) + spoiled;
    }
}

// The sum of a value over the lanes before this one.
FUNCTION int sum_before(int value) {
    int sum = value;
#pragma unroll
    for (int stride = 1; stride < 32; stride *= 2) {
        const int earlier = __shfl_sync(ALL_LANES, sum, max(lane() - stride, 0));
        if (lane() >= stride) sum += earlier;
    }
    return sum - value;
}

// One block sorts all picks by counting, and cuts each expert's into tiles. An expert's picks may come in any order,
// since no pick's result depends on its place.
KERNEL(sort_picks, SortPicks, 1024, 1) {
    __shared__ int counts[MOST_EXPERTS];
    FOR_SHARE(expert, a.num_experts) counts[expert] = 0;
    FOR_SHARE(tile, a.num_tiles) a.tiles[tile] = {0, 0, 0};
    __syncthreads();  // The counts are zero.
    FOR_SHARE(pick, a.num_picks) atomicAdd(&counts[a.picks[pick].expert], 1);
    __syncthreads();  // All picks have been counted.

    // Each count becomes its expert's first place. A lane of the first warp has a run of experts.
    if (warp() == 0) {
        const int share = (a.num_experts + 31) / 32, first = lane() * share, end = min(first + share, a.num_experts);
        int places = 0, tiles = 0;
        for (int expert = first; expert < end; expert++) {
            places += counts[expert];
            tiles += (counts[expert] + a.tile_rows - 1) / a.tile_rows;
        }
        int place = sum_before(places), tile = sum_before(tiles);
        for (int expert = first; expert < end; expert++) {
            const int end_place = place + counts[expert];
            counts[expert] = place;
            for (; place < end_place; place += a.tile_rows) a.tiles[tile++] = {expert, place, min(place + a.tile_rows, end_place)};
            place = end_place;
        }
    }
    __syncthreads();  // Each expert has its first place.

    FOR_SHARE(index, a.num_picks) {
        Pick& pick = a.picks[index];
        const int place = atomicAdd(&counts[pick.expert], 1);
        pick.place = place;
        a.tokens[place] = index / a.active;
        a.experts[place] = pick.expert;
    }
}

// Adds each row's picks to it, best first.
KERNEL(scatter, Scatter, 256, 1) {
    const int octet = own_column(), octets = stride_of(a.width) / 8;
    if (8 * octet >= a.width) return;
    const Out<Floats> out = a.out.as_writable<Floats>().row(blockIdx.x, octets);
    Floats sum = out[octet];
#pragma unroll 4
    for (int rank = 0; rank < a.active; rank++) {
        const Pick pick = a.picks.row(blockIdx.x, a.active)[rank];
        const Floats result = a.results.as<Floats>().row(pick.place, octets)[octet];
        FOR_EIGHT(i) sum.at[i] += pick.weight * result.at[i];
    }
    out[octet] = sum;
}
