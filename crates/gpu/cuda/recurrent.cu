// The ops that keep a recurrent state. A layer's states are `[slot, value]`.

// A thread has one channel of up to CONV_ROWS rows. Only a segment's first task reaches back into its state, and so it
// is the one that then saves the new states, which are `[position, channel]` with the oldest first.
KERNEL(convolve, Convolve, 128, 1) {
    const StateTask task = a.tasks[blockIdx.x];
    const int channel = own_column(), reach = (a.kernel_size - 1) * a.dilation;
    if (channel >= a.channels) return;
    auto state = [&](int slot) { return a.states.row(slot, reach * a.channels) + channel; };
    auto part = [&](int token, int index) { return a.x.row(task.first_row + token, a.x_stride)[index * a.channels + channel]; };
    // The input of a token of the segment, or of one before it.
    auto input = [&](int token) {
        if (token < 0) return task.has_source ? state(task.source)[(reach + token) * a.channels] : 0.0f;
        return a.is_gated ? part(token, 0) * part(token, 2) : part(token, 0);
    };

    for (int token = task.first_token; token < min(task.first_token + CONV_ROWS, task.num_rows); token++) {
        f32 sum = a.bias ? a.bias[channel] : 0.0f;
        for (int tap = 0; tap < a.kernel_size; tap++) sum += a.kernel[tap * a.channels + channel] * input(token - reach + tap * a.dilation);
        a.out.row(task.first_row + token, stride_of(a.channels))[channel] = sum * (a.is_gated ? part(token, 1) : sigmoid(sum));
    }
    if (task.first_token > 0) return;
    // The source is written over last.
    for (int index = 0; index < 2 * task.num_saves; index++) {
        const Save save = task.saves[index % task.num_saves];
        const bool is_source = task.has_source && save.slot == task.source;
        if (is_source != (index >= task.num_saves)) continue;
        for (int position = 0; position < reach; position++) state(save.slot)[position * a.channels] = input(save.num_rows - reach + position);
    }
}

FUNCTION f32 softplus(f32 x) { return x > 20 ? x : log1pf(expf(x)); }

// The recurrence of Gated DeltaNet and of Mamba-2. A state is `[column, key]`, and its columns are independent. Eight
// lanes hold one in their registers, PER_LANE keys each, and take it through a whole segment.
template <int PER_LANE> FUNCTION void scan(const Scan& a) {
    const StateTask task = a.tasks[blockIdx.x];
    const int columns = a.value_heads * a.value_dim, eighth = lane() % 8;
    // Lanes past the end only take part in the sums.
    const bool is_inside = own_column() / 8 < columns;
    const int column = min(own_column() / 8, columns - 1), head = column / a.value_dim;
    const int first_key = head / (a.value_heads / a.key_heads) * a.key_dim + eighth;
    auto stored = [&](int slot) { return a.states.row(slot, columns * a.key_dim) + (column * a.key_dim + eighth); };
    auto has_key = [&](int i) { return 8 * i + eighth < a.key_dim; };

    f32 state[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) state[i] = task.has_source && has_key(i) ? stored(task.source)[8 * i] : 0.0f;
    const f32 rate = -expf(a.a_log[head]);
    int next_save = 0;
    for (int token = 0; token < task.num_rows; token++) {
        const In<f32> qkv = a.qkv.row(task.first_row + token, a.qkv_stride), gates = a.gates.row(task.first_row + token, a.gates_stride);
        const In<f32> query = qkv + (a.first_query + first_key), key = qkv + (a.first_key + first_key);
        const f32 value = qkv[a.first_value + column];
        f32 dt = softplus(gates[a.first_dt + head] + a.dt_bias[head]);
        if (a.skip) dt = bounded(dt, a.least_dt, a.most_dt);
        const f32 decay = expf(rate * dt);

        f32 keys[PER_LANE], recalled = 0, output = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            keys[i] = has_key(i) ? key[8 * i] : 0.0f;
            state[i] *= decay;
            recalled += state[i] * keys[i];
        }
        const f32 update = a.skip ? dt * value : sigmoid(gates[head]) * (value - across_lanes<8>(recalled, Sum()));
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            state[i] += keys[i] * update;
            if (has_key(i)) output += state[i] * query[8 * i];
        }
        output = across_lanes<8>(output, Sum()) + (a.skip ? a.skip[head] * value : 0.0f);
        if (!is_inside) continue;

        if (eighth == 0) a.out.row(task.first_row + token, stride_of(columns))[column] = output;
        for (; next_save < task.num_saves && task.saves[next_save].num_rows == token + 1; next_save++) {
            const Out<f32> slot = stored(task.saves[next_save].slot);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                if (has_key(i)) slot[8 * i] = state[i];
            }
        }
    }
}

KERNEL(scan_128, Scan, 128, 1) { scan<16>(a); }
KERNEL(scan_512, Scan, 128, 1) { scan<64>(a); }
