// What becomes of a product's sums: they are scaled, biased and activated.

// The choice is made once for all N values.
template <int N> FUNCTION void activate(const Epilogue& epilogue, f32 (&values)[N]) {
    auto each = [&](auto function) {
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = function(values[i]);
    };
    switch (epilogue.activation) {
        case SILU: return each([](f32 x) { return x * sigmoid(x); });
        case GELU: return each([](f32 x) { return 0.5f * x * (1 + erff(0.70710678f * x)); });
        case GELU_TANH: return each([](f32 x) { return gelu_tanh(x); });
        case RELU: return each([](f32 x) { return x < 0 ? 0.0f : x; });
        case RELU_SQUARED: return each([](f32 x) { return x < 0 ? 0.0f : x * x; });
        case TANH: return each([&](f32 x) { return soft_cap(x, epilogue.cap); });
        case CLAMPED_SWIGLU:
            each([&](f32 x) { return bounded(x, LOWEST, epilogue.cap); });
            return each([&](f32 x) { return x * sigmoid(epilogue.alpha * x); });
    }
}

// What an activated gate is multiplied by.
FUNCTION f32 gated_value(const Epilogue& epilogue, f32 up) {
    return epilogue.activation == CLAMPED_SWIGLU ? bounded(up, -epilogue.cap, epilogue.cap) + 1 : up;
}

// Attention gives its rows no scales.
FUNCTION f32 row_scale(In<f32> scales, int row) { return scales ? scales[row] : 1.0f; }

// One value of a product that cuBLAS has left, before its activation.
FUNCTION f32 product_at(const Sums& sums, int row, int column) {
    const f32 sum = sums.wide ? sums.wide.row(row, sums.columns)[column] : widen(sums.narrow.row(row, sums.columns)[column]) * NARROWING;
    const f32 update = sums.updates ? sums.updates.row(row, sums.columns)[column] : 0.0f;
    return sum * sums.column_scales[column] * row_scale(sums.row_scales, row) + (sums.bias ? sums.bias[column] : 0.0f) + update;
}

FUNCTION void add_octet(Floats& values, In<f32> terms, int octet) {
    const Floats term = terms.as<Floats>()[octet];
    FOR_EIGHT(i) values.at[i] += term.at[i];
}

// Eight such values.
FUNCTION Floats product_octet(const Sums& sums, int row, int octet) {
    Floats values;
    if (sums.wide) {
        values = sums.wide.row(row, sums.columns).as<Floats>()[octet];
    } else {
        const Octet halves = sums.narrow.row(row, sums.columns).as<Octet>()[octet];
        FOR_EIGHT(i) values.at[i] = widen_at(halves, i) * NARROWING;
    }
    const Floats scales = sums.column_scales.as<Floats>()[octet];
    const f32 of_row = row_scale(sums.row_scales, row);
    FOR_EIGHT(i) values.at[i] = values.at[i] * scales.at[i] * of_row;
    if (sums.bias) add_octet(values, sums.bias, octet);
    if (sums.updates) add_octet(values, sums.updates.row(row, sums.columns), octet);
    return values;
}
