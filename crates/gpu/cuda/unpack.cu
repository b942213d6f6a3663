// Turns the slabs that the CPU multiplies, and a compiled model holds, into the layout of weights.cu. A block has a
// column. The layouts that are read here are described in the kernels crate, in the files that each function names.
//
// A column is divided by a power of two that brings its Euclidean length to 2^COLUMN_EXPONENT. That lets f16 hold bf16
// weights exactly, and bounds every sum of a product.

// The slab with the block's column, in one strip of 64 depths. See matrix/planes.rs.
struct Slab {
    In<u8> runs, scales;
    int plane_bytes, column;

    FUNCTION Slab(const Unpack& a, int strip) : plane_bytes(a.plane_bytes), column(blockIdx.x % 64) {
        const int index = blockIdx.x / 64 * a.weights.groups + strip;
        runs = a.planes.row(index, a.piece_bytes);
        scales = a.scales.row(index, a.scales_bytes);
    }

    template <class T> FUNCTION T read(int at) const { return (runs + (at % 256 / 64 * plane_bytes + at / 256 * 64 + at % 64)).as<T>()[0]; }
};

FUNCTION f32 widen_bf16(u32 bits) { return __uint_as_float(bits << 16); }

// See matrix/plain.rs and matrix/twelve.rs.
FUNCTION f32 float_weight(const Unpack& a, const Slab& slab, int depth) {
    const int column = slab.column;
    switch (a.format) {
        case FROM_F32: return slab.read<f32>((depth * 64 + column) * 4);
        case FROM_F16: return widen(slab.read<f16>((depth * 64 + column) * 2));
        case FROM_BF16: return widen_bf16(slab.read<u16>((depth / 2 * 64 + column) * 4 + depth % 2 * 2));
        default: {
            const int half = depth % 8 / 4, at = depth / 8 * 768 + column / 4 * 16 + depth % 4 / 2 * 8 + column % 4 * 2 + depth % 2;
            const u32 high = a.high_bytes.row(blockIdx.x / 64, 16)[slab.read<u8>(at + 512) >> 4 * half & 15];
            return widen_bf16(high << 8 | slab.read<u8>(at + 256 * half));
        }
    }
}

// Sets the column's scale, which is at least so large that `largest` fits in f16, and returns its inverse.
FUNCTION f32 scale_column(const Unpack& a, f64 squares, f32 largest) {
    const f32 length = sqrt(across_block(squares, Sum()));
    const f32 scale = power_for(fmaxf(length, across_block(largest, Largest())) + taint(length), COLUMN_EXPONENT);
    if (threadIdx.x == 0) a.weights.column_scales.as_writable<f32>()[a.first_column + blockIdx.x] = scale;
    return 1 / scale;
}

KERNEL(unpack_floats, Unpack, 128, 1) {
    const int octets = 8 * a.weights.groups;
    const In<i32> ends = a.outlier_ends + blockIdx.x;
    const int first_outlier = a.outlier_ends ? ends[0] : 0, num_outliers = a.outlier_ends ? ends[1] - first_outlier : 0;
    f64 squares = 0;
    FOR_SHARE(octet, octets) {
        const Slab slab(a, octet / 8);
        FOR_EIGHT(i) {
            const f64 weight = float_weight(a, slab, octet % 8 * 8 + i);
            squares += weight * weight;
        }
    }
    FOR_SHARE(index, num_outliers) {
        const f64 weight = a.outliers[first_outlier + index].weight;
        squares += weight * weight;
    }
    const f32 inverse = scale_column(a, squares, 0);

    const Out<Octet> out = a.weights.codes.as_writable<Octet>().row(a.first_column + blockIdx.x, octets);
    FOR_SHARE(octet, octets) {
        const Slab slab(a, octet / 8);
        auto weight = [&](int i) { return inverse * float_weight(a, slab, octet % 8 * 8 + i); };
        Octet halves;
#pragma unroll
        for (int i = 0; i < 4; i++) halves.at[i] = narrow_pair(weight(2 * i), weight(2 * i + 1));
        out[octet] = halves;
    }
    __syncthreads();  // The outliers' stand-ins have been written.
    FOR_SHARE(index, num_outliers) {
        const Outlier outlier = a.outliers[first_outlier + index];
        out.as_writable<f16>()[outlier.depth] = narrow(inverse * outlier.weight);
    }
}

// See quantized/mod.rs and scaled/codes.rs.
template <int CODING> FUNCTION u32 code_at(const Unpack& a, const Slab& slab, int depth) {
    if constexpr (CODING == E4M3) {
        return slab.read<u8>(depth * 64 + slab.column);
    } else {
        const int quad = a.format == FROM_INTEGERS ? depth % 16 : depth / 4;
        const int byte = a.format == FROM_INTEGERS ? depth / 16 : depth % 4;
        auto field = [&](int first_run, int width) {
            const int bit = quad * width;
            return slab.read<u8>((first_run + bit / 8) * 256 + slab.column * 4 + byte) >> bit % 8 & ((1 << width) - 1);
        };
        const int low_bits = a.code_bits >= 8 ? 8 : a.code_bits >= 4 ? 4 : 2, high_bits = a.code_bits - low_bits;
        const u32 code = field(0, low_bits) | (high_bits ? field(2 * low_bits, high_bits) << low_bits : 0);
        return CODING == BYTES ? code + 128 - a.middle_code : code;
    }
}

struct Scaling {
    f32 scale, offset;
};

// The scale and the offset of the levels in one quarter of a strip. See scaled/scales.rs.
FUNCTION Scaling scaling_at(const Unpack& a, int strip, int quarter) {
    const Slab slab(a, strip);
    const int column = slab.column;
    const bool has_steps = a.scale_type == STEPS || a.scale_type == NIBBLE_STEPS;
    const int factors_bytes = has_steps ? (a.offsets == MINIMUMS ? 64 : 32) : 0;
    const int group_bytes = (a.scales_bytes - factors_bytes) / (4 >> a.weights.scale_shift);
    const In<u8> group = slab.scales + (factors_bytes + (quarter >> a.weights.scale_shift) * group_bytes);
    const int values_bytes = a.scale_type == SCALE_F32 ? 256 : a.scale_type == SCALE_F16 || a.scale_type == SCALE_BF16 ? 128 : 64;

    // The first of a group's values is its scale, and the second its minimum.
    auto value = [&](int which) {
        const In<u8> values = group + which * values_bytes;
        const f32 factor = has_steps ? widen(Slab(a, strip / 4 * 4 + column / 16).scales.as<f16>()[16 * which + column % 16]) : 1.0f;
        switch (a.scale_type) {
            case SCALE_F32: return values.as<f32>()[column];
            case SCALE_F16: return widen(values.as<f16>()[column]);
            case SCALE_BF16: return widen_bf16(values.as<u16>()[column]);
            case SCALE_E8M0: return __uint_as_float(max((u32)values[column] << 23, 1u << 22));
            case SCALE_E4M3: return 256 * widen(e4m3_levels(values[column], 0)) * a.column_factors[blockIdx.x];
            case STEPS: return (signed char)values[column] * factor;
            default: return (group[column] >> 4 * which & 15) * factor;
        }
    };
    const f32 scale = value(0);
    f32 offset = 0;
    if (a.offsets == ZERO_POINTS) offset = (a.middle_code - group[values_bytes + column]) * scale;
    if (a.offsets == MINIMUMS) offset = a.middle_code * scale + value(1);
    return {scale * a.level_unit, offset};
}

template <int CODING> FUNCTION void unpack_codes(const Unpack& a) {
    const Weights& weights = a.weights;
    const int column = a.first_column + blockIdx.x, quarters = 4 * weights.groups;
    f64 squares = 0;
    f32 largest = 0;
    FOR_SHARE(index, quarters) {
        const Slab slab(a, index / 4);
        Words<BITS<CODING> / 2> codes = {};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            codes.at[i * BITS<CODING> / 32] |= code_at<CODING>(a, slab, index % 4 * 16 + i) << i * BITS<CODING> % 32;
        }
        weights.codes.as_writable<Words<BITS<CODING> / 2>>().row(column, quarters)[index] = codes;

        const Scaling scaling = scaling_at(a, index / 4, index % 4);
        largest = fmaxf(largest, fmaxf(fabsf(scaling.scale), fabsf(scaling.offset)));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Octet octet = levels<CODING>(weights, codes, half);
            FOR_EIGHT(i) {
                const f64 weight = widen_at(octet, i) * scaling.scale + scaling.offset;
                squares += weight * weight;
            }
        }
    }
    const f32 inverse = scale_column(a, squares, largest);

    const int scales = quarters >> weights.scale_shift;
    FOR_SHARE(index, scales) {
        const int quarter = index << weights.scale_shift;
        const Scaling scaling = scaling_at(a, quarter / 4, quarter % 4);
        weights.scales.as_writable<f16>().row(column, scales)[index] = narrow(inverse * scaling.scale);
        if (weights.offsets) weights.offsets.as_writable<f16>().row(column, scales)[index] = narrow(inverse * scaling.offset);
    }
}

KERNEL(unpack_bytes, Unpack, 128, 1) { unpack_codes<BYTES>(a); }
KERNEL(unpack_e4m3, Unpack, 128, 1) { unpack_codes<E4M3>(a); }
KERNEL(unpack_nibbles, Unpack, 128, 1) { unpack_codes<NIBBLES>(a); }
