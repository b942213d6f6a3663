// Kernels that make whole rows. A block has a row, and a thread has eight neighbouring values at a time.
//
// Each writes only the forms that its `Outputs` name: f32 values, or f16 halves for a product to read.

// Returns zeros past the width, and does not ask `load` for an octet that lies wholly there.
template <class Load> FUNCTION Floats within(int width, int octet, Load load) {
    Floats values = {};
    if (8 * octet < width) values = load(octet);
    FOR_EIGHT(i) values.at[i] = 8 * octet + i < width ? values.at[i] : 0.0f;
    return values;
}

FUNCTION f32 sum_of_squares(const Floats& values) {
    f32 sum = 0;
    FOR_EIGHT(i) sum += values.at[i] * values.at[i];
    return sum;
}

// Writes the row whose octets `load` gives. For its halves, it is divided by a power of two that brings its Euclidean
// length to 2^ROW_EXPONENT, which bounds every sum of a product. `arranged` gives the octets in the order of the halves.
template <class Load, class Arranged> FUNCTION void write_row(const Outputs& out, Load load, Arranged arranged, bool is_arranged) {
    const int octets = stride_of(out.width) / 8;
    auto smoothed = [&](Floats values, int octet) {
        if (out.factors && octet < octets) {
            const Floats factors = out.factors.as<Floats>()[octet];
            FOR_EIGHT(i) values.at[i] *= factors.at[i];
        }
        return values;
    };
    // A thread's first octet stays in its registers. Only very wide rows have more, which are made twice.
    Floats first = {};
    f32 squares = 0;
    FOR_SHARE(octet, octets) {
        Floats values = within(out.width, octet, load);
        if (out.values) out.values.as_writable<Floats>().row(blockIdx.x, octets)[octet] = values;
        values = smoothed(values, octet);
        squares += sum_of_squares(values);
        if (octet == (int)threadIdx.x) first = values;
    }
    if (!out.halves) return;

    const f32 scale = power_for(sqrtf(across_block(squares, Sum())), ROW_EXPONENT);
    const f32 inverse = 1 / scale;
    if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
    // Lanes past the end only take part in the Hadamard rotation.
    FOR_SHARE(octet, (octets + 31) / 32 * 32) {
        Floats values = first;
        if (octet != (int)threadIdx.x || is_arranged) values = smoothed(within(out.width, octet, arranged), octet);
        FOR_EIGHT(i) values.at[i] *= inverse;
        if (out.factors) hadamard_rotate<GROUP>(values.at);
        Octet halves;
#pragma unroll
        for (int i = 0; i < 4; i++) halves.at[i] = narrow_pair(values.at[2 * i], values.at[2 * i + 1]);
        if (octet < octets) out.halves.as_writable<Octet>().row(blockIdx.x, octets)[octet] = halves;
    }
}

template <class Load> FUNCTION void write_row(const Outputs& out, Load load) { write_row(out, load, load, false); }

FUNCTION int group_of(const RowGroups& groups, int row) { return groups.experts ? groups.experts[row] : row / groups.rows_each; }
FUNCTION int token_of(const RowGroups& groups, int row) { return groups.experts ? groups.tokens[row] : row % groups.rows_each; }

// Copies rows, and readies them for a matrix: for the one of their group, if there is a table.
KERNEL(copy_rows, CopyRows, ROW_THREADS, 1) {
    Outputs out = a.out;
    In<i32> order = a.order;
    if (a.table) {
        const Weights& weights = a.table[group_of(a.row_groups, blockIdx.x)];
        out.factors = weights.factors;
        order = weights.order;
    }
    const In<f32> x = a.x.row(a.from ? a.from[blockIdx.x] : blockIdx.x, stride_of(out.width));
    auto load = [&](int octet) { return Floats(x.as<Floats>()[octet]); };
    auto arranged = [&](int octet) {
        if (!order) return load(octet);
        Floats values;
        FOR_EIGHT(i) values.at[i] = x[order[min(8 * octet + i, out.width - 1)]];
        return values;
    };
    write_row(out, load, arranged, (bool)order);
}

// Applies the epilogue to what cuBLAS has left. A panel of a gated matrix has 32 gates, and then what they gate.
KERNEL(finish_product, FinishProduct, ROW_THREADS, 1) {
    write_row(a.out, [&](int octet) {
        const int first = a.epilogue.is_gated ? octet / 4 * 8 + octet % 4 : octet;
        Floats values = product_octet(a.sums, blockIdx.x, first);
        Floats up = {};
        if (a.epilogue.is_gated) up = product_octet(a.sums, blockIdx.x, first + 4);
        activate(a.epilogue, values.at);
        if (a.epilogue.is_gated) {
            FOR_EIGHT(i) values.at[i] *= gated_value(a.epilogue, up.at[i]);
        }
        return values;
    });
}

// Adds a product or other rows to `x`, and then applies an RMS norm, or with a bias a layer norm. Either half may be
// left out.
KERNEL(add_and_norm, AddAndNorm, ROW_THREADS, 1) {
    const int width = a.out.width, octets = stride_of(width) / 8;
    const Out<Floats> x = a.x.as_writable<Floats>().row(blockIdx.x, octets);
    Floats first = {};
    f32 total = 0, squares = 0;
    FOR_SHARE(octet, (width + 7) / 8) {
        const Floats values = within(width, octet, [&](int) {
            Floats sum = x[octet];
            if (a.addend || a.sums.columns) {
                const Floats term = a.addend ? a.addend.as<Floats>().row(blockIdx.x, octets)[octet] : product_octet(a.sums, blockIdx.x, octet);
                FOR_EIGHT(i) sum.at[i] += a.factor * term.at[i];
                x[octet] = sum;
            }
            return sum;
        });
        FOR_EIGHT(i) total += values.at[i];
        squares += sum_of_squares(values);
        if (octet == (int)threadIdx.x) first = values;
    }
    if (!a.weight) return;

    const f32 mean = a.bias ? across_block(total, Sum()) / width : 0.0f;
    auto centred = [&](int octet) {
        Floats values = first;
        if (octet != (int)threadIdx.x) values = x[octet];
        FOR_EIGHT(i) values.at[i] -= mean;
        return values;
    };
    if (a.bias) {
        squares = 0;
        FOR_SHARE(octet, octets) squares += sum_of_squares(within(width, octet, centred));
    }
    const f32 scale = 1 / sqrtf(across_block(squares, Sum()) / width + a.epsilon);
    write_row(a.out, [&](int octet) {
        const Floats weight = a.weight.as<Floats>()[octet];
        Floats values = centred(octet);
        FOR_EIGHT(i) values.at[i] *= scale * weight.at[i];
        if (a.bias) add_octet(values, a.bias, octet);
        return values;
    });
}
