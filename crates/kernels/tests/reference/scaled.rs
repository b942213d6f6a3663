use half::{bf16, f16};
use tailrace_backend::scheme::{Levels, ScaleType, ScaledBlock, Scheme};

use super::coded::stored_and_mapped;
use super::*;

const OUT_FEATURES: usize = 150;
const IN_FEATURES: usize = 176;

fn schemes() -> impl Iterator<Item = Scheme> {
    let scheme = |levels, scale, group| Scheme { levels, scale, group, has_zeros: false, is_reordered: false };
    let integers = Levels::INTEGER_BITS.map(|bits| scheme(Levels::Integer(bits), ScaleType::Bf16, 64));
    let with_zeros = integers.map(|it| Scheme { scale: ScaleType::F16, group: 32, has_zeros: true, ..it });
    let others = [
        Scheme { is_reordered: true, ..with_zeros[2] },
        scheme(Levels::E2m1, ScaleType::E8m0, 32),
        scheme(Levels::E2m1, ScaleType::E4m3, 16),
        scheme(Levels::NonLinear, ScaleType::Steps, 32),
        scheme(Levels::E4m3, ScaleType::F32, 64),
    ];
    integers.into_iter().chain(with_zeros).chain(others)
}

fn random_column(rng: &mut Rng, scheme: Scheme) -> Vec<ScaledBlock> {
    let mut block = ScaledBlock { factor: rng.f32() / 400.0, ..ScaledBlock::default() };
    let code = |rng: &mut Rng| rng.u8(..) >> (8 - scheme.levels.bits());
    let blocks = (0..IN_FEATURES).step_by(ScaledBlock::LEN).map(|depth| {
        let small = (rng.f32() - 0.5) / 64.0;
        if depth % usize::from(scheme.group) == 0 {
            block.zero = if scheme.has_zeros { code(rng) } else { scheme.levels.zero() };
            (block.scale, block.factor) = match scheme.scale {
                ScaleType::F32 => (small, 1.0),
                ScaleType::F16 => (f16::from_f32(small).to_f32(), 1.0),
                ScaleType::Bf16 => (bf16::from_f32(small).to_f32(), 1.0),
                ScaleType::E8m0 => (2f32.powi(rng.i32(-20..2)), 1.0),
                ScaleType::E4m3 => (Levels::E4m3.of(rng.u8(..0x7f)), block.factor),
                ScaleType::Steps if depth % 64 == 0 => (rng.i8(-32..32).into(), f16::from_f32(small).to_f32()),
                ScaleType::Steps => (rng.i8(-32..32).into(), block.factor),
            };
        }
        ScaledBlock { codes: [(); _].map(|()| code(rng)), ..block }
    });
    blocks.collect()
}

/// A matrix of random codes, and its weights.
fn random_matrix(cpu: &mut Cpu, rng: &mut Rng, scheme: Scheme, out_features: usize) -> (Matrix, Table) {
    let blocks = Vec::from_iter((0..out_features).map(|_| random_column(rng, scheme)));
    let mut order = Vec::from_iter(0..IN_FEATURES as u32);
    if scheme.is_reordered {
        rng.shuffle(&mut order);
    }
    let weights = blocks.iter().map(|column| {
        let mut weights = vec![0.0; IN_FEATURES];
        let values = column.iter().flat_map(|block| block.values(scheme.levels));
        order.iter().zip(values).for_each(|(&input, value)| weights[input as usize] = value);
        weights
    });
    let part = Part { out_features, read: &reader(&blocks), bias: None };
    let given_order = if scheme.is_reordered { &order[..] } else { &[] };
    (cpu.pack_scaled(Fusion::Stacked(&[part]), IN_FEATURES, scheme, given_order).unwrap(), weights.collect())
}

fn pack_floats(cpu: &mut Cpu, table: &Table, format: Format) -> Matrix {
    let part = Part { out_features: table.len(), read: &reader(table), bias: None };
    cpu.pack(Fusion::Stacked(&[part]), table[0].len(), format, None).unwrap()
}

#[test]
fn every_scheme_multiplies_as_its_values_do_to_the_bit() {
    let mut rng = Rng::with_seed(1);
    let mut portable = Cpu::new(Isa::PORTABLE, 1).unwrap();
    for scheme in schemes() {
        let (packed, table) = random_matrix(&mut portable, &mut rng, scheme, OUT_FEATURES);
        let matrix = stored_and_mapped(&packed);
        assert_eq!(Format::named(&Format::Scaled(scheme).to_string()), Some(Format::Scaled(scheme)));
        assert_eq!(columns(&matrix), table, "{scheme:?}");
        let x = random(&mut rng, 41, IN_FEATURES);
        let floats = pack_floats(&mut portable, &table, Format::F32);
        let mut expected = multiply(&mut portable, &x, &floats);
        if scheme.is_reordered {
            // Its sums run in the order of its groups.
            expected = multiply(&mut portable, &x, &matrix);
            assert_close(&expected, 1e-5, "reordered", |row, column| dot(&x[row], &table[column]));
        }
        for mut cpu in cpus() {
            for count in [1, 2, 3, 4, 41] {
                assert!(multiply(&mut cpu, &x[..count], &matrix) == expected[..count], "{scheme:?} {}", cpu.isa());
            }
        }
    }
}

#[test]
#[allow(clippy::single_range_in_vec_init, reason = "a piece is a list of ranges")]
fn sections_and_their_pieces_keep_their_weights_and_their_size() {
    let mut rng = Rng::with_seed(2);
    for mut cpu in cpus() {
        let nvfp4 = schemes().find(|scheme| scheme.scale == ScaleType::E4m3).unwrap();
        let (first, mut table) = random_matrix(&mut cpu, &mut rng, nvfp4, 128);
        let mut rest = random(&mut rng, 70, IN_FEATURES);
        rest.iter_mut().flatten().for_each(|weight| *weight = bf16::from_f32(*weight).to_f32());
        let second = pack_floats(&mut cpu, &rest, Format::Bf16);
        table.extend(rest);
        let whole = stored_and_mapped(&Matrix::from_sections(vec![first, second]));
        // Two panels of 4.5 bits and two of 16, each three slabs deep.
        assert_eq!(whole.shape().format.matrix_bytes(198, IN_FEATURES), 2 * 3 * (2304 + 8192));

        for (piece, outputs, inputs) in [
            (MatrixPiece::Whole, vec![0..198], 0..IN_FEATURES),
            (MatrixPiece::OutFeatures(vec![64..128, 192..198]), vec![64..128, 192..198], 0..IN_FEATURES),
            (MatrixPiece::OutFeatures(vec![100..140]), vec![100..140], 0..IN_FEATURES),
            (MatrixPiece::InFeatures(64..IN_FEATURES), vec![0..198], 64..IN_FEATURES),
        ] {
            let expected = Table::from_iter(outputs.into_iter().flatten().map(|at| table[at][inputs.clone()].to_vec()));
            let matrix = cpu.cut(&whole, &piece).unwrap();
            assert_eq!(columns(&matrix), expected, "{piece:?}");
            let x = random(&mut rng, 5, inputs.len());
            let floats = pack_floats(&mut cpu, &expected, Format::F32);
            assert!(multiply(&mut cpu, &x, &matrix) == multiply(&mut cpu, &x, &floats), "{piece:?} {}", cpu.isa());
        }
    }
}

#[test]
fn a_name_with_an_unknown_option_is_no_format() {
    assert!(Format::named("scaled-int4-f16-32-zeros").is_some());
    for name in ["scaled-int4-f16-32-zeros-sparse", "scaled-int7-f16-32", "coded-7", "sections-"] {
        assert_eq!(Format::named(name), None);
    }
}
