use tailrace_backend::{
    ConvKind, ConvLayer, ConvSpec, RecurrentSpec, ScanLayer, ScanRule, ScanSpec, StateSave, StateSegment,
};

use super::*;

const ROWS: usize = 20;

/// `run(segment, first)` runs the rows from `first` on. Returns the result of all rows, which going on from the state
/// after any of them must repeat, whether in that state's slot or in another.
fn run_from_each_state(mut run: impl FnMut(StateSegment<'_>, usize) -> Table) -> Table {
    let saves = Vec::from_iter((1..=ROWS).map(|num_rows| StateSave { num_rows, slot: num_rows as u32 }));
    let whole = run(StateSegment { rows: 0..ROWS, source: None, saves: &saves }, 0);
    for first in 1..ROWS {
        for slot in [0, first as u32] {
            let saves = &[StateSave { num_rows: ROWS - first, slot }];
            let rest = run(StateSegment { rows: 0..ROWS - first, source: Some(first as u32), saves }, first);
            assert!(rest == whole[first..], "from row {first}");
        }
    }
    whole
}

#[test]
fn a_convolution_goes_on_from_any_saved_state() {
    let mut rng = Rng::with_seed(8);
    let cases = [
        (150, 3, 1, ConvKind::Gated),
        (7, 8, 1, ConvKind::Gated),
        (64, 2, 1, ConvKind::Silu),
        (70, 6, 3, ConvKind::Silu),
    ];
    for (channels, kernel_size, dilation, kind) in cases {
        let x = random(&mut rng, ROWS, 3 * channels);
        let kernel = random(&mut rng, 1, kernel_size * channels);
        let bias = random(&mut rng, 1, channels);
        let expected = |row: usize, channel: usize| {
            let part = |row: usize, part: usize| f64::from(x[row][part * channels + channel]);
            let input = |row| if kind == ConvKind::Gated { part(row, 0) * part(row, 2) } else { part(row, 0) };
            let term = |back: usize| {
                let tap = kernel[0][(kernel_size - 1 - back) * channels + channel];
                Some(f64::from(tap) * input(row.checked_sub(back * dilation)?))
            };
            let sum = f64::from(bias[0][channel]) + (0..kernel_size).filter_map(term).sum::<f64>();
            if kind == ConvKind::Gated { part(row, 1) * sum } else { sum * sigmoid(sum) }
        };

        for mut cpu in cpus() {
            let spec = RecurrentSpec { conv: ConvSpec { channels, kernel_size, dilation }, scan: None, layers: 2 };
            let mut states = RecurrentStates::new(spec, ROWS + 1).unwrap();
            let whole = run_from_each_state(|segment, first| {
                let layer = ConvLayer { index: 1, kernel: &to_rows(&kernel), bias: Some(&to_rows(&bias)), kind };
                let mut out = Rows::new(ROWS, channels);
                cpu.convolve(&mut states, layer, [segment].into_iter(), &to_rows(&x[first..]), &mut out);
                to_table(&out)
            });
            assert_close(&whole, 1e-5, "convolution", expected);
        }
    }
}

const DT_LIMITS: [f32; 2] = [0.5, 1.2];

/// `heads` has each head's `a_log`, `dt_bias` and `skip`.
fn reference_scan(spec: ScanSpec, is_delta: bool, qkv: &Table, gates: &Table, heads: &Table) -> Vec<Vec<f64>> {
    let ScanSpec { key_heads, key_dim, value_heads, value_dim } = spec;
    let keys = spec.keys_size();
    let [q, k, v] = if is_delta { [0, keys, 2 * keys] } else { [spec.values_size() + keys, spec.values_size(), 0] };
    let mut out = vec![vec![0.0; spec.values_size()]; qkv.len()];
    for column in 0..spec.values_size() {
        let head = column / value_dim;
        let first = head / (value_heads / key_heads) * key_dim;
        let [a_log, dt_bias, skip] = [0, 1, 2].map(|index| f64::from(heads[index][head]));
        let mut state = vec![0.0; key_dim];
        for ((row, gates), out) in qkv.iter().zip(gates).zip(&mut out) {
            let read = |state: &[f64], at: usize| {
                state.iter().zip(&row[at + first..]).map(|(s, &x)| s * f64::from(x)).sum::<f64>()
            };
            let value = f64::from(row[v + column]);
            let dt = (f64::from(gates[value_heads + head]) + dt_bias).exp().ln_1p();
            let dt = if is_delta { dt } else { dt.clamp(DT_LIMITS[0].into(), DT_LIMITS[1].into()) };
            state.iter_mut().for_each(|s| *s *= (-a_log.exp() * dt).exp());
            let update = if is_delta { sigmoid(gates[head].into()) * (value - read(&state, k)) } else { dt * value };
            state.iter_mut().zip(&row[k + first..]).for_each(|(s, &key)| *s += f64::from(key) * update);
            out[column] = read(&state, q) + if is_delta { 0.0 } else { skip * value };
        }
    }
    out
}

#[test]
fn a_scan_follows_its_rule_and_goes_on_from_any_saved_state() {
    let mut rng = Rng::with_seed(9);
    // Qwen3.5's heads, heads that straddle strips as Nemotron's do, and tiny ones.
    for (key_heads, key_dim, value_heads, value_dim) in [(1, 128, 2, 128), (2, 20, 6, 80), (3, 5, 3, 7)] {
        let scan = ScanSpec { key_heads, key_dim, value_heads, value_dim };
        let mut qkv = random(&mut rng, ROWS, scan.qkv_size());
        // Longer keys would make the delta rule diverge.
        qkv.iter_mut().flatten().for_each(|value| *value *= 0.3);
        let gates = random(&mut rng, ROWS, 2 * value_heads);
        let heads = random(&mut rng, 3, value_heads);
        let [a_log, dt_bias, skip] = [0, 1, 2].map(|index| to_rows(&heads[index..=index]));

        for (mut cpu, is_delta) in cpus().flat_map(|cpu| [(cpu.with_same_threads(), true), (cpu, false)]) {
            let conv = ConvSpec { channels: 1, kernel_size: 2, dilation: 1 };
            let mut states =
                RecurrentStates::new(RecurrentSpec { conv, scan: Some(scan), layers: 2 }, ROWS + 1).unwrap();
            let whole = run_from_each_state(|segment, first| {
                let rule = if is_delta {
                    ScanRule::GatedDelta
                } else {
                    ScanRule::Mamba2 { skip: &skip, dt_limits: DT_LIMITS }
                };
                let layer = ScanLayer { index: 1, a_log: &a_log, dt_bias: &dt_bias, rule };
                let mut out = Rows::new(ROWS, scan.values_size());
                cpu.scan(
                    &mut states,
                    layer,
                    [segment].into_iter(),
                    &to_rows(&qkv[first..]),
                    &to_rows(&gates[first..]),
                    &mut out,
                );
                to_table(&out)
            });
            let expected = reference_scan(scan, is_delta, &qkv, &gates, &heads);
            assert_close(&whole, 1e-5, "scan", |row, column| expected[row][column]);
        }
    }
}
