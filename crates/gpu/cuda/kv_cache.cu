// The paged KV cache, and RoPE on the way into it.
//
// A layer's cache is `[block, KV head]`, and an entry has its keys and then its values, with heads padded to `dim`. They
// lie in the order in which lanes hand them to the tensor cores, so attention needs no shared memory and no barrier.
// They are f16, or bytes that an f16 scale for each key and then for each value follow.

FUNCTION int key_place(int token, int i, int dim) {
    return ((token / 8 * (dim / 32) + i / 32) * 32 + token % 8 * 4 + i % 32 / 8) * 8 + i % 8;
}

FUNCTION int value_place(int token, int i, int dim) {
    return BLOCK_TOKENS * dim + (i / 16 * 32 + i % 8 * 4 + token % 8 / 2) * 8 + i % 16 / 8 * 4 + token / 8 * 2 + token % 2;
}

// The size of an entry, in f16 values.
FUNCTION int entry_len(int dim, bool is_int8) { return is_int8 ? BLOCK_TOKENS * (dim + 2) : 2 * BLOCK_TOKENS * dim; }

// One lane's view of an entry.
template <bool IS_INT8> struct Entry {
    In<f16> halves;
    int dim;
    // For the tokens before the ninth and from it on: the scale of the lane's key, and those of its two values.
    u32 key_scales[2], value_scales[2];

    FUNCTION Entry(In<f16> cache, int index, int dim) : halves(cache.row(index, entry_len(dim, IS_INT8))), dim(dim) {
        if constexpr (IS_INT8) {
            const In<f16> scales = halves + BLOCK_TOKENS * dim;
#pragma unroll
            for (int side = 0; side < 2; side++) {
                key_scales[side] = twice(scales[8 * side + lane() / 4]);
                value_scales[side] = (scales + BLOCK_TOKENS).template as<u32>()[4 * side + lane() % 4];
            }
        }
    }

    FUNCTION Octet octet(int index, u32 even_scales, u32 odd_scales) const {
        if constexpr (IS_INT8) {
            const Words<2> bytes = halves.template as<Words<2>>()[index + lane()];
            Octet decoded;
#pragma unroll
            for (int i = 0; i < 4; i++) decoded.at[i] = multiply_add_pairs(byte_levels(bytes.at[i / 2], i % 2), i % 2 ? odd_scales : even_scales, 0);
            return decoded;
        } else {
            return halves.template as<Octet>()[index + lane()];
        }
    }

    // Of eight tokens, 32 dimensions of the keys.
    FUNCTION Octet keys(int side, int index) const {
        const u32 scale = IS_INT8 ? key_scales[side] : 0;
        return octet(side * dim + 32 * index, scale, scale);
    }

    // Of all tokens, 16 dimensions of the values.
    FUNCTION Octet values(int index) const { return octet(2 * dim + 32 * index, IS_INT8 ? value_scales[0] : 0, IS_INT8 ? value_scales[1] : 0); }
};

// Leaves each row's angles for all layers of a step, as `[row, cosines then sines]`.
KERNEL(compute_angles, ComputeAngles, 64, 1) {
    const Token token = a.tokens[blockIdx.x];
    const Out<f32> angles = a.angles.row(blockIdx.x, 2 * a.pairs);
    FOR_SHARE(pair, a.pairs) {
        const int axis = a.axes ? a.axes[pair] : 0;
        const int coordinate = axis == 0 ? token.time : axis == 1 ? token.height : token.width;
        f32 sine, cosine;
        sincosf((a.group ? token.position / a.group * a.group : coordinate) * a.frequencies[pair], &sine, &cosine);
        angles[pair] = a.scale * cosine;
        angles[a.pairs + pair] = a.scale * sine;
    }
}

// A warp applies an RMS norm and RoPE to a head in shared memory.
FUNCTION void norm_and_rotate(f32* head, int size, In<f32> weight, f32 epsilon, In<f32> angles, int pairs) {
    __syncwarp();  // The head has been loaded.
    if (weight) {
        f32 squares = 0;
        for (int i = lane(); i < size; i += 32) squares += head[i] * head[i];
        const f32 scale = 1 / sqrtf(across_lanes<32>(squares, Sum()) / size + epsilon);
        for (int i = lane(); i < size; i += 32) head[i] *= scale * weight[i];
    }
    __syncwarp();  // The head has been normed.
    for (int i = lane(); i < pairs; i += 32) {
        const f32 first = head[i], second = head[pairs + i], cosine = angles[i], sine = angles[pairs + i];
        head[i] = first * cosine - second * sine;
        head[pairs + i] = second * cosine + first * sine;
    }
    __syncwarp();  // The head has been rotated.
}

// Narrows a value to f16, clamped to its finite range. NaN stays NaN.
FUNCTION f16 saturate(f32 value) { return narrow(bounded(value, -65504, 65504)); }

// A warp's head, in shared memory.
union Head {
    f32 at[MOST_HEAD_DIM];
    Floats octets[MOST_HEAD_DIM / 8];
};

#define FOR_HEAD_OCTETS(octet, dim) for (int octet = lane(); 8 * octet < (dim); octet += 32)

// Loads one of a row's heads, padded with zeros: from the rows, or from the sums that cuBLAS has left for them.
FUNCTION void load_head(const Rotate& a, int index, Head& head) {
    const int row = blockIdx.x, first = index * a.head_dim;
    const In<f32> qkv = a.qkv.row(row, a.qkv_stride);
    if (a.head_dim % 8) {
        for (int i = lane(); i < a.dim; i += 32) head.at[i] = i >= a.head_dim ? 0.0f : a.qkv ? qkv[first + i] : product_at(a.sums, row, first + i);
        return;
    }
    FOR_HEAD_OCTETS(octet, a.dim) {
        Floats values = {};
        if (8 * octet < a.head_dim) values = a.qkv ? qkv.as<Floats>()[first / 8 + octet] : product_octet(a.sums, row, first / 8 + octet);
        head.octets[octet] = values;
    }
}

// Narrows `factor * value + term`. A value that is not finite becomes NaN.
FUNCTION Octet saturate_octet(Floats values, f32 factor, f32 term) {
    Octet halves = {};
    FOR_EIGHT(i) halves.at[i / 2] |= (u32)saturate(values.at[i] * factor + term + taint(values.at[i])) << i % 2 * 16;
    return halves;
}

// Caches a key or a value as bytes. `spoiled` is zero, or NaN if its scale is to be.
template <class Place> FUNCTION void store_bytes(Out<f16> entry, const Head& head, int dim, int scale_place, f32 spoiled, Place place) {
    f32 peak = 0;
    for (int i = lane(); i < dim; i += 32) peak = fmaxf(peak, fabsf(head.at[i]));
    const f16 scale = narrow(bounded(across_lanes<32>(peak, Largest()) / 127, 0x1p-24f, 515) + spoiled);
    if (lane() == 0) entry[BLOCK_TOKENS * dim + scale_place] = scale;
    const f32 inverse = 1 / widen(scale);
    for (int i = lane(); i < dim; i += 32) entry.as_writable<u8>()[place(i)] = (int)(128.5f + fminf(fmaxf(head.at[i] * inverse, -127), 127));
}

// A warp applies QK-norm and RoPE to one head of one row: a query for `attend`, or a key, which it caches with its value.
KERNEL(rotate_heads, Rotate, 32 * HEAD_WARPS, 1) {
    __shared__ Head heads[HEAD_WARPS][2];
    const int row = blockIdx.x, index = blockIdx.y * HEAD_WARPS + warp(), kv_head = index - a.query_heads;
    if (kv_head >= a.stored_heads) return;
    Head &head = heads[warp()][0], &value = heads[warp()][1];
    const Token token = a.tokens[row];
    load_head(a, index, head);
    if (kv_head >= 0) load_head(a, index + a.stored_heads, value);
    norm_and_rotate(head.at, a.head_dim, kv_head < 0 ? a.query_norm : a.key_norm, a.epsilon, a.angles.row(row, 2 * a.rope_pairs), a.rope_pairs);
    if (a.is_int8) {
        // Rotating queries and keys alike keeps their products, and spreads the outliers that would set a key's scale.
        for (int i = lane(); i < a.dim; i += 32) {
            f32 rotated[1] = {head.at[i]};
            hadamard_rotate<32>(rotated);
            head.at[i] = rotated[0];
        }
        __syncwarp();  // The outliers have been spread.
    }
    if (kv_head < 0) {
        const Out<Octet> query = a.queries.as_writable<Octet>().row(row * a.query_heads + index, a.dim / 8);
        FOR_HEAD_OCTETS(octet, a.dim) query[octet] = saturate_octet(head.octets[octet], token.query_factor, 0);
        return;
    }

    // Stale values are multiplied by zero, and so must be finite. A bad one shows in its key instead.
    f32 spoiled = 0;
    for (int i = lane(); i < a.dim; i += 32) {
        spoiled += taint(head.at[i]) + taint(value.at[i]);
        if (taint(value.at[i]) != 0) value.at[i] = 0;
    }
    spoiled = across_lanes<32>(spoiled, Sum());
    const int slot = token.position % BLOCK_TOKENS;
    const Out<f16> entry = a.cache.row(token.table[token.position / BLOCK_TOKENS] * a.stored_heads + kv_head, entry_len(a.dim, a.is_int8));
    if (a.is_int8) {
        store_bytes(entry, head, a.dim, slot, spoiled, [&](int i) { return key_place(slot, i, a.dim); });
        store_bytes(entry, value, a.dim, BLOCK_TOKENS + slot, 0, [&](int i) { return value_place(slot, i, a.dim); });
        return;
    }
    FOR_HEAD_OCTETS(octet, a.dim) entry.as_writable<Octet>()[key_place(slot, 8 * octet, a.dim) / 8] = saturate_octet(head.octets[octet], 1, spoiled);
    for (int i = lane(); i < a.dim; i += 32) entry[value_place(slot, i, a.dim)] = saturate(value.at[i]);
}
