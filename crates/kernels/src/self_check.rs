//! Compares an instruction set's kernels with the portable ones before they are trusted. Hypervisors
//! have been known to advertise features that they break.

use crate::{
    Activation, Attention, AttentionLayer, AttentionSpec, Cpu, Epilogue, Error, Format, Fusion, Heads, Isa, Norm, Part,
    Room, Rows, Segment,
};

const HEADS: Heads = Heads { query: 2, kv: 1, dim: 32 };
const DEPTH: usize = (HEADS.query + 2 * HEADS.kv) * HEADS.dim;
const OUTPUTS: usize = HEADS.query * HEADS.dim;
const TOLERANCE: f32 = 1e-3;

pub(crate) fn run(isa: Isa) -> Result<(), Error> {
    if isa == Isa::PORTABLE {
        return Ok(());
    }
    for ((kernel, actual), (_, expected)) in results(isa)?.into_iter().zip(results(Isa::PORTABLE)?) {
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= TOLERANCE * (1.0 + b.abs());
        if !actual.iter().zip(&expected).all(close) {
            return Err(Error::SelfCheck { isa, kernel });
        }
    }
    Ok(())
}

fn fill(seed: usize, values: &mut [f32]) {
    for (index, value) in values.iter_mut().enumerate() {
        *value = ((seed * DEPTH + index) * 7919 % 257) as f32 / 256.0 - 0.5;
    }
}

fn last_row(rows: &Rows) -> Vec<f32> {
    let mut values = vec![0.0; rows.width()];
    rows.read(rows.count() - 1, 0, &mut values);
    values
}

fn sample_rows(count: usize) -> Rows {
    let (mut rows, mut values) = (Rows::new(count, DEPTH), [0.0; DEPTH]);
    for row in 0..count {
        fill(row, &mut values);
        rows.write(row, 0, &values);
    }
    rows
}

fn results(isa: Isa) -> Result<Vec<(&'static str, Vec<f32>)>, Error> {
    let mut cpu = Cpu::unchecked(isa, 1)?;
    let mut results = Vec::new();
    let read = |column, values: &mut [f32]| {
        fill(column, values);
        Ok(())
    };
    let part = Part { columns: OUTPUTS, read: &read, bias: None };
    // One row takes the direct path, seven the widened one.
    let (one, seven) = (sample_rows(1), sample_rows(7));
    let mut out = Rows::new(7, OUTPUTS);
    for format in Format::ALL {
        let matrix = cpu.pack(Fusion::Gated { gate: part, up: part }, DEPTH, format, None)?;
        for x in [&one, &seven] {
            cpu.matmul(x, &matrix, Epilogue::Gate(Activation::Silu), &mut out);
            results.push(("matrix", last_row(&out)));
        }
    }

    let room = Room { num_blocks: 1, max_rows: 7, max_table_entries: 1 };
    let mut attention = Attention::new(&cpu, AttentionSpec::causal(HEADS, 1, &[0.5; HEADS.dim / 2]), room)?;
    attention.begin([Segment { num_tokens: 7, position: 0, blocks: &[0] }].into_iter());
    cpu.attend(&mut attention, AttentionLayer::plain(0, HEADS), &seven, &mut out);
    results.push(("attention", last_row(&out)));

    let mut normed = Rows::new(7, DEPTH);
    cpu.norm(&seven, 0..7, Norm { weight: &one, bias: Some(&one), epsilon: 1e-5 }, &mut normed);
    let normed = last_row(&normed);
    let peak = cpu.peak(&normed).map_or(f32::NAN, |peak| peak.value);
    results.push(("softmax", vec![peak, cpu.log_sum_exp(&normed, peak)]));
    results.push(("norm", normed));
    Ok(results)
}
