// Draws each row's token, with the same filters and keyed draws as the engine's sampler. A block has a row.

// The likeliest token weighs this. The weights of 2^22 tokens still fit in 64 bits.
constexpr f32 FULL_WEIGHT = 0x1p40f;

// A row of logits, and which of its tokens may be drawn.
struct Logits {
    In<Floats> octets;
    int width;
    In<u8> allowed;
    bool is_flat;

    FUNCTION int num_octets() const { return (width + 7) / 8; }

    template <class Use> FUNCTION void each_of(int octet, Use use) const {
        const Floats values = octets[octet];
        const u32 bits = allowed ? allowed[octet] : 0xff;
        FOR_EIGHT(i) {
            if (8 * octet + i < width && bits >> i & 1) use(8 * octet + i, is_flat ? 0.0f : values.at[i]);
        }
    }

    // Calls `use(token, logit)` for this thread's share of the tokens.
    template <class Use> FUNCTION void each(Use use) const {
        FOR_SHARE(octet, num_octets()) each_of(octet, use);
    }

    // The likeliest token of those whose rank is `least` or more.
    FUNCTION u64 best_from(u64 least) const {
        u64 best = LAST_RANK;
        each([&](int token, f32 logit) {
            const u64 rank = ranked(logit, token);
            if (rank >= least && rank < best) best = rank;
        });
        return across_block(best, Least());
    }
};

// The tokens that the filters have left so far. A score is the base-2 logarithm of a weight, and 0 for the likeliest.
struct Candidates {
    f32 peak, scale;
    // Top-k keeps logits up to this key, and top-p and min-p keep scores up to the next.
    u32 last_logit = ~0u, last_score = ~0u;
    // Typical sampling keeps scores whose nearness to the mean is up to this key.
    f32 mean = 0;
    u32 last_nearness = ~0u;

    // The product must round alike wherever it is used, and so is never fused with a sum.
    FUNCTION f32 score(f32 logit) const { return __fmul_rn(logit - peak, scale); }
    FUNCTION u32 nearness(f32 logit) const { return descending(-fabsf(score(logit) - mean)); }

    FUNCTION u64 weight(f32 logit) const {
        const bool is_left = descending(logit) <= last_logit && descending(score(logit)) <= last_score && nearness(logit) <= last_nearness;
        return is_left ? (u64)(exp2f(score(logit)) * FULL_WEIGHT) : 0;
    }

    FUNCTION u64 total(const Logits& logits) const {
        u64 sum = 0;
        logits.each([&](int, f32 logit) { sum += weight(logit); });
        return across_block(sum, Sum());
    }
};

// The weight that makes up `share` of `total`. It is at least that of one token.
FUNCTION u64 share_of(u64 total, f64 share) {
    const u64 weight = (u64)(share * total);
    return weight < total ? weight + 1 : total;
}

FUNCTION Candidates filter(const Logits& logits, const Draw& draw, f32 peak) {
    __shared__ Histogram histogram;
    Candidates left = {peak, draw.scale};
    // Returns the key of the token with which the weights, in the order of their keys, come to `share` of them all.
    auto key_at = [&](f32 share, u64 total, auto key_of) {
        u64 needed = share_of(total, share);
        return least_key_reaching(histogram, needed, [&](auto count) {
            logits.each([&](int, f32 logit) { count(key_of(logit), [&] { return left.weight(logit); }); });
        });
    };
    if (draw.top_k) {
        u64 needed = draw.top_k;
        left.last_logit = least_key_reaching(histogram, needed, [&](auto count) {
            logits.each([&](int, f32 logit) { count(descending(logit), [] { return 1; }); });
        });
    }
    if (draw.top_p < 1) {
        left.last_score = key_at(draw.top_p, left.total(logits), [&](f32 logit) { return descending(left.score(logit)); });
    }
    if (draw.min_p > 0) left.last_score = min(left.last_score, descending(log2f(draw.min_p)));
    if (draw.typical_p < 1) {
        // A token's surprise is as far from the entropy as its score is from the mean score.
        const u64 total = left.total(logits);
        f32 weighted = 0;
        logits.each([&](int, f32 logit) {
            if (const u64 weight = left.weight(logit)) weighted += left.score(logit) * weight;
        });
        left.mean = across_block(weighted, Sum()) / total;
        left.last_nearness = key_at(draw.typical_p, total, [&](f32 logit) { return left.nearness(logit); });
    }
    return left;
}

// Going up by id, takes the token whose weight brings the sum past `uniform` of the whole.
FUNCTION int draw_among(const Logits& logits, const Candidates& left, f64 uniform) {
    u64 needed = share_of(left.total(logits), uniform);
    const int octet = first_reaching(logits.num_octets(), needed, [&](int index) {
        u64 sum = 0;
        logits.each_of(index, [&](int, f32 logit) { sum += left.weight(logit); });
        return sum;
    });
    int drawn = 0;
    u64 sum = 0;
    logits.each_of(octet, [&](int token, f32 logit) {
        if (sum < needed) drawn = token;
        sum += left.weight(logit);
    });
    return drawn;
}

// Adjusts logits in place. Each adjustment keeps the logit as it was.
FUNCTION void adjust(Out<f32> values, const Draw& draw) {
    __syncthreads();  // The logits have been read as they were.
    FOR_SHARE(index, draw.num_adjustments) {
        Adjustment& it = draw.adjustments[index];
        it.original = values[it.token];
        const f32 biased = it.original + it.bias;
        const f32 repeated = biased < 0 ? biased * it.repetition : biased / it.repetition;
        values[it.token] = bounded(repeated, -LOGIT_LIMIT, LOGIT_LIMIT) - it.penalty;
    }
    __syncthreads();  // The logits have been adjusted.
}

// A row's results are its token, its log-sum-exp, the token's logit and the count of likelier ones, and then the id and
// the logit of each of the likeliest. The log-sum-exp is NaN if any logit is not finite.
KERNEL(sample, Sample, 1024, 1) {
    const Draw& draw = a.draws[blockIdx.x];
    const Out<f32> values = a.logits.row(blockIdx.x, stride_of(a.width));
    const Out<u32> results = a.results + draw.first_result;
    auto report = [&](int index, u32 word) {
        if (threadIdx.x == 0) results[index] = word;
    };
    const Logits raw = {values.as<Floats>(), a.width, {}, false};

    int token = index_of(raw.best_from(0));
    const f32 peak = values[token];
    const f32 given = values[draw.given];
    f32 total = 0;
    u32 likelier = 0;
    raw.each([&](int, f32 logit) {
        total += __expf(logit - peak) + taint(logit);
        likelier += logit > given;
    });
    const f32 log_sum_exp = peak + logf(across_block(total, Sum()));
    report(1, __float_as_uint(log_sum_exp));
    if (taint(log_sum_exp) != 0) return;
    report(3, draw.is_given ? across_block(likelier, Sum()) : 0);

    u64 least = 0;
    for (int index = 0; index < draw.num_top; index++) {
        const u64 next = raw.best_from(least);
        report(RESULT_WORDS + 2 * index, index_of(next));
        report(RESULT_WORDS + 2 * index + 1, __float_as_uint(values[index_of(next)]));
        least = next + 1;
    }

    const Logits edited = {raw.octets, a.width, draw.allowed, draw.is_flat != 0};
    if (draw.num_adjustments || draw.allowed) {
        adjust(values, draw);
        // A mask that leaves no token gives the first.
        token = max(index_of(edited.best_from(0)), 0);
    }
    if (draw.is_random) token = draw_among(edited, filter(edited, draw, draw.is_flat ? 0.0f : values[token]), draw.uniform);
    if (draw.is_given) token = draw.given;
    report(0, token);
    report(2, __float_as_uint(values[token]));
    __syncthreads();  // An adjusted logit has been reported, which its original now replaces.
    FOR_SHARE(index, draw.num_adjustments) {
        if (draw.adjustments[index].token == token) results[2] = __float_as_uint(draw.adjustments[index].original);
    }
}
