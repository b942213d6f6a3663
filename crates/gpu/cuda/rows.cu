// Kernels that work on each row by itself. A row's index is `blockIdx.x`.

#define FOR_COLUMNS(column, end) for (int column = threadIdx.x; column < (end); column += blockDim.x)

// Makes a row the input of a product: f16, padded with zeros, and divided by a power of two that puts its largest
// value near 2^11. Nothing can then overflow, even in the Hadamard rotation that integer weights need.
FUNCTION void convert_row(In<f32> x, int width, f32 peak, In<f32> factors, Out<u32> halves, Out<f32> scales) {
    const u32 exponent = max(__float_as_uint(across_block(peak, Largest())) >> 23, 32u) - 11;
    const f32 inverse = __uint_as_float((254 - exponent) << 23);
    if (threadIdx.x == 0) scales[blockIdx.x] = __uint_as_float(exponent << 23);
    const int pairs = (width + GROUP - 1) / GROUP * GROUP / 2;
    FOR_COLUMNS(pair, pairs) {
        f32 values[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int column = 2 * pair + i;
            values[i] = column < width ? x[column] * (factors ? factors[column] : 1.0f) * inverse : 0.0f;
        }
        if (factors) hadamard_rotate(values);
        halves.row(blockIdx.x, pairs)[pair] = narrow_pair(values[0], values[1]);
    }
}

KERNEL(convert, Convert, 1024, 1) {
    const In<f32> x = a.x.row(blockIdx.x, a.width);
    f32 peak = 0;
    FOR_COLUMNS(column, a.width) peak = fmaxf(peak, fabsf(x[column] * (a.factors ? a.factors[column] : 1.0f)));
    convert_row(x, a.width, peak, a.factors, a.halves, a.scales);
}

// Applies an RMS norm, or with a bias a layer norm. It also converts its result.
KERNEL(normalise, Normalise, 1024, 1) {
    const In<f32> x = a.x.row(blockIdx.x, a.width);
    const Out<f32> out = a.out.row(blockIdx.x, a.width);
    f32 mean = 0, squares = 0, peak = 0;
    if (a.bias) {
        FOR_COLUMNS(column, a.width) mean += x[column];
        mean = across_block(mean, Sum()) / a.width;
    }
    FOR_COLUMNS(column, a.width) squares += (x[column] - mean) * (x[column] - mean);
    const f32 scale = 1 / sqrtf(across_block(squares, Sum()) / a.width + a.epsilon);
    FOR_COLUMNS(column, a.width) {
        const f32 value = (x[column] - mean) * scale * a.weight[column] + (a.bias ? a.bias[column] : 0.0f);
        out[column] = value;
        peak = fmaxf(peak, fabsf(value));
    }
    convert_row(out.as<f32>(), a.width, peak, In<f32>{}, a.halves, a.scales);
}

// `out[to[row]] = factor * weights[row] * x[from[row]]`, or `+=`. Any of the three lists may be missing.
KERNEL(move_rows, MoveRows, 256, 1) {
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    const f32 factor = a.factor * (a.weights ? a.weights[row] : 1.0f);
    const f32 value = factor * a.x.row(a.from ? a.from[row] : row, a.width)[column];
    f32& out = a.out.row(a.to ? a.to[row] : row, a.width)[column];
    out = a.adds ? out + value : value;
}

// Writes two words for each row: the first column that has its largest value, and its log-sum-exp, which is NaN if any
// value is not finite.
KERNEL(find_peak, FindPeak, 1024, 1) {
    const In<f32> x = a.x.row(blockIdx.x, a.width);
    f32 peak = LOWEST, total = 0;
    int first = a.width;
    FOR_COLUMNS(column, a.width) peak = fmaxf(peak, x[column]);
    peak = across_block(peak, Largest());
    FOR_COLUMNS(column, a.width) {
        const f32 value = x[column];
        total += expf(value - peak) + taint(value);
        if (value == peak) first = min(first, column);
    }
    first = across_block(first, Least());
    total = across_block(total, Sum());
    if (threadIdx.x == 0) {
        a.peaks[2 * blockIdx.x] = first;
        a.peaks[2 * blockIdx.x + 1] = __float_as_uint(peak + logf(total));
    }
}
