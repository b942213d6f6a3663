//! Products in each format, their epilogues, and adapters' updates.

use std::array::from_fn;
use std::slice;
use std::sync::Arc;

use tailrace_backend::scheme::{Levels, Offsets, ScaleType, ScaledBlock, Scheme};
use tailrace_backend::{Activation, AdapterWeights, Epilogue, Grouping, Norm};
use tailrace_kernels::{Format, Fusion, LowRankPacker, LowRankTerm, Part};

use super::probe::{INTEGER_TOLERANCE, MAX_ROWS, Probe, TOLERANCE};
use crate::Error;
use crate::hardware::Load;

/// A GPU's loop over the depth repeats after 1,024 inputs, or after 2,048 with codes of four bits. None of these sizes
/// is a whole number of slabs.
const DEEP: usize = 2200;
const SHALLOW: usize = 200;
const NARROW: usize = 40;
/// cuBLAS takes two calls for so many outputs of a quantised matrix, and a row this long is more than a block holds.
const WIDE: usize = 8300;

pub(super) fn check<D: Load>(probe: &mut Probe<'_, D>) -> Result<(), Error> {
    // A GPU takes one or two times eight rows in a tile, codes up to 64 rows in several tiles, and more in cuBLAS.
    for (format, counts) in
        [(Format::F16, &[1, 13, 17][..]), (Format::Int8, &[1, 27, 65]), (Format::Int4, &[1, 27, 65])]
    {
        let matrix = probe.matrix(format, NARROW, DEEP)?;
        products(probe, format, &matrix, [NARROW, DEEP], counts)?;
    }
    let matrix = probe.matrix(Format::Int8, WIDE, 8)?;
    products(probe, Format::Int8, &matrix, [WIDE, 8], &[65])?;
    for format in [Format::F32, Format::Bf16, Format::Bf16In12] {
        let matrix = probe.matrix(format, 2 * NARROW, SHALLOW)?;
        products(probe, format, &matrix, [2 * NARROW, SHALLOW], &[2])?;
    }
    for (levels, scale, group, offsets, is_reordered) in [
        (Levels::E4m3, ScaleType::F32, 64, Offsets::None, false),
        (Levels::E2m1, ScaleType::E8m0, 32, Offsets::None, false),
        (Levels::E2m1, ScaleType::E4m3, 16, Offsets::None, false),
        (Levels::Integer(4), ScaleType::F16, 64, Offsets::ZeroPoints, true),
        (Levels::Integer(5), ScaleType::Steps, 32, Offsets::Minimums, false),
    ] {
        let scheme = Scheme { levels, scale, group, offsets, is_reordered };
        let matrix = scaled_matrix(probe, scheme, [NARROW, ScaleType::INPUTS_PER_FACTOR])?;
        products(probe, Format::Scaled(scheme), &matrix, [NARROW, ScaleType::INPUTS_PER_FACTOR], &[2, 65])?;
    }
    [2, 17].into_iter().try_for_each(|count| epilogues(probe, count))?;
    norms(probe)
}

fn products<D: Load>(
    probe: &mut Probe<'_, D>,
    format: Format,
    matrix: &D::Matrix,
    [out_features, in_features]: [usize; 2],
    counts: &[usize],
) -> Result<(), Error> {
    let mut columns = probe.room(in_features)?;
    probe.device.embed(matrix, &[out_features as u32 - 1, 5], &mut columns);
    probe.note(&format!("{format} embedding"), TOLERANCE, &columns)?;
    let mut out = probe.room(out_features)?;
    for &count in counts {
        let x = probe.rows(count, in_features)?;
        probe.device.project(&x, matrix, Epilogue::Store, &mut out);
        let tolerance = if format.is_integer() { INTEGER_TOLERANCE } else { TOLERANCE };
        probe.note(&format!("{format} product, {count} x {in_features} x {out_features}"), tolerance, &out)?;
    }
    Ok(())
}

/// Its scales are powers of two, which every type holds.
fn scaled_matrix<D: Load>(
    probe: &mut Probe<'_, D>,
    scheme: Scheme,
    [out_features, in_features]: [usize; 2],
) -> Result<D::Matrix, Error> {
    let random = &mut probe.random;
    // E4M3's codes for NaN end in seven ones.
    let code_mask = if scheme.levels == Levels::E4m3 { 0xf7 } else { u8::MAX >> (8 - scheme.levels.bits()) };
    let factor = if scheme.scale.has_steps() || scheme.scale == ScaleType::E4m3 { 0.25 } else { 1.0 };
    let mut blocks = Vec::new();
    while blocks.len() * ScaledBlock::LEN < out_features * in_features {
        let (zero, minimum) = match scheme.offsets {
            Offsets::None => (scheme.levels.zero(), 0.0),
            Offsets::ZeroPoints => (random.u8(..) & code_mask, 0.0),
            Offsets::Minimums => (0, f32::from(random.i8(-60..0))),
        };
        let shared =
            ScaledBlock { minimum, ..ScaledBlock::new([0; _], zero, f32::from(1u8 << random.u8(..4)), factor) };
        for _ in 0..usize::from(scheme.group) / ScaledBlock::LEN {
            blocks.push(ScaledBlock { codes: from_fn(|_| random.u8(..) & code_mask), ..shared });
        }
    }
    let mut order = Vec::from_iter((0..in_features as u32).filter(|_| scheme.is_reordered));
    random.shuffle(&mut order);
    let read = |column: usize, out: &mut [ScaledBlock]| {
        out.copy_from_slice(&blocks[column * in_features / ScaledBlock::LEN..][..out.len()]);
        Ok(())
    };
    let part = Part { out_features, read: &read, bias: None };
    let packed = probe.cpu.pack_scaled(Fusion::Stacked(slice::from_ref(&part)), in_features, scheme, &order)?;
    probe.load(&packed)
}

fn epilogues<D: Load>(probe: &mut Probe<'_, D>, count: usize) -> Result<(), Error> {
    use Activation::{ClampedSwiglu, Gelu, GeluTanh, Relu, ReluSquared, Silu, Tanh};
    const INPUTS: usize = 8;
    const OUTPUTS: usize = 128;
    const RANK: usize = 20;
    let x = probe.rows(count, INPUTS)?;
    let matrix = probe.matrix(Format::F16, OUTPUTS, INPUTS)?;
    let [down, up] = [INPUTS, OUTPUTS].map(|features| probe.values(RANK * features));
    let term = LowRankTerm { rank: RANK, scale: 0.3, down, up, columns: (0..OUTPUTS).collect() };
    let update = LowRankPacker::new(1 << 16).pack(&[term], INPUTS, OUTPUTS)?;
    let adapter: AdapterWeights = Arc::new(());

    let plain =
        [Silu, Gelu, GeluTanh, Relu, ReluSquared, Tanh { cap: 2.0 }].map(|it| (Epilogue::Activate(it), OUTPUTS));
    let gated = [Silu, ClampedSwiglu { alpha: 1.7, limit: 1.0 }].map(|it| (Epilogue::Gate(it), OUTPUTS / 2));
    for (epilogue, width) in plain.into_iter().chain(gated).chain([(Epilogue::Add, OUTPUTS)]) {
        let mut out = probe.rows(count, width)?;
        probe.device.adapt(&x, Grouping::Even(1), |row, _| (row % 2 == 1).then_some(&adapter), |_, _| Some(&update));
        probe.device.project(&x, &matrix, epilogue, &mut out);
        probe.note(&format!("{epilogue:?} of {count} rows, with an adapter"), TOLERANCE, &out)?;
    }
    Ok(())
}

/// A product, an addition, a norm and another product, which a GPU fuses.
fn norms<D: Load>(probe: &mut Probe<'_, D>) -> Result<(), Error> {
    let into_rows = probe.matrix(Format::F16, SHALLOW, 8)?;
    for (name, format, has_bias) in [("RMS norm", Format::F16, false), ("layer norm", Format::Int8, true)] {
        let matrix = probe.matrix(format, NARROW, SHALLOW)?;
        let [weight, bias] = [probe.vector(SHALLOW)?, probe.vector(SHALLOW)?];
        let norm = Norm { weight: &weight, bias: has_bias.then_some(&bias), epsilon: 0.1 };
        let [input, mut x] = [probe.rows(MAX_ROWS, 8)?, probe.rows(MAX_ROWS, SHALLOW)?];
        let [mut normed, mut out] = [probe.room(SHALLOW)?, probe.room(NARROW)?];
        probe.device.project(&input, &into_rows, Epilogue::Add, &mut x);
        probe.device.norm(&x, 0..MAX_ROWS, norm, &mut normed);
        probe.device.project_in_f32(&normed, &matrix, Epilogue::Store, &mut out);
        probe.note(name, TOLERANCE, &normed)?;
        probe.note(&format!("product after {name}"), if has_bias { INTEGER_TOLERANCE } else { TOLERANCE }, &out)?;
    }

    let [weight, bias] = [probe.vector(WIDE)?, probe.vector(WIDE)?];
    let [mut x, addend, mut normed] = [probe.rows(4, WIDE)?, probe.rows(3, WIDE)?, probe.rows(2, WIDE)?];
    probe.device.retain(&mut x, &[0, 2, 3]);
    probe.device.add(&addend, 0.5, &mut x);
    probe.device.norm(&x, 1..3, Norm { weight: &weight, bias: Some(&bias), epsilon: 0.1 }, &mut normed);
    probe.note("norm of wide rows", TOLERANCE, &normed)
}
