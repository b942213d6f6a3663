// Kernels that work on some columns of each row, such as its heads. A row's index is `blockIdx.x`.

FUNCTION int own_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

// A block has one group of one row.
KERNEL(norm_groups, NormGroups, 1024, 1) {
    const Out<f32> x = a.x.row(blockIdx.x, a.stride) + blockIdx.y * a.size;
    f32 squares = 0;
    FOR_SHARE(i, a.size) squares += x[i] * x[i];
    const f32 factor = a.scale / sqrtf(across_block(squares, Sum()) / a.size + a.epsilon);
    const int first_weight = blockIdx.y * a.size % a.weight_len;
    FOR_SHARE(i, a.size) x[i] *= a.weight ? factor * a.weight[first_weight + i] : factor;
}

KERNEL(sum_groups, SumGroups, 1024, 1) {
    const In<f32> x = a.x.row(blockIdx.x, a.stride) + blockIdx.y * a.size;
    f32 sum = 0;
    FOR_SHARE(i, a.size) sum += x[i];
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) a.out.row(blockIdx.x, a.out_stride)[blockIdx.y] = a.factor * sum;
}

FUNCTION f32 gate_function(int function, f32 gate) {
    switch (function) {
        case GATE_SIGMOID: return sigmoid(gate);
        case GATE_SILU: return gate * sigmoid(gate);
        case GATE_GELU_TANH: return gelu_tanh(gate);
        case GATE_SIGMOID_OF_ROOT: return sigmoid(gate == 0 ? 0.0f : copysignf(sqrtf(bounded(fabsf(gate), 1e-6f, -LOWEST)), gate));
        default: return gate;
    }
}

KERNEL(gate, Gate, 256, 1) {
    const int column = own_column();
    if (column >= a.width) return;
    const f32 gate = a.gates.row(blockIdx.x, a.gates_stride)[column / a.group];
    a.x.row(blockIdx.x, stride_of(a.width))[column] *= gate_function(a.function, gate);
}

// `x = clamp((x - bias) * scale)`, of which any step may be left out.
KERNEL(map_values, MapValues, 256, 1) {
    const int column = own_column();
    if (column >= a.width) return;
    f32& value = a.x.row(blockIdx.x, stride_of(a.width))[column];
    if (a.bias) value -= a.bias[column];
    if (a.scale) value *= a.scale[column % a.scale_len];
    if (a.low) value = bounded(value, a.low[0], a.high[0]);
}

// The blocks go through the rows of each repeat. A thread has one column of `out`, and adds all that falls into it.
KERNEL(add_areas, AddAreas, 256, 1) {
    const int repeat = blockIdx.x / a.rows, row = blockIdx.x % a.rows, column = own_column();
    if (column >= a.out_columns) return;
    const In<f32> x = a.x.row(repeat, a.x_step).row(row, a.x_stride);
    f32& out = a.out.row(repeat, a.out_step).row(row, a.out_stride)[column];
    f32 sum = out;
    for (int from = column % a.x_columns; from < a.x_columns; from += a.out_columns) sum += a.factor * x[from];
    out = sum;
}

// `ranges` has the first row and the end of each group.
KERNEL(pool, Pool, 256, 1) {
    const int column = own_column(), stride = stride_of(a.width);
    if (column >= a.width) return;
    const int first = a.ranges[2 * blockIdx.x], end = a.ranges[2 * blockIdx.x + 1];
    f32 sum = 0, peak = LOWEST;
#pragma unroll 8
    for (int row = first; row < end; row++) {
        const f32 value = a.x.row(row, stride)[column];
        sum += value;
        peak = fmaxf(peak, value);
    }
    a.out.row(blockIdx.x, stride)[column] = a.is_mean ? sum / (end - first) : peak + taint(sum);
}

// Moves what the host has uploaded to where it belongs. A block has one piece.
KERNEL(copy_pieces, CopyPieces, 256, 1) {
    const Piece piece = a.pieces[blockIdx.x];
    FOR_SHARE(word, piece.words) piece.to[word] = piece.from[word];
}
