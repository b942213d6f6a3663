use half::f16;

use super::*;

/// 64 weights, with one of the four kinds of scales that can be held.
fn pair(rng: &mut Rng, bits: u8, kind: usize) -> [CodedBlock; 2] {
    let factor = |rng: &mut Rng| f16::from_f32((rng.f32() - 0.5) / 64.0 / f32::from(1u16 << bits));
    let shared = (factor(rng), factor(rng));
    [(); 2].map(|()| {
        let (scale, offset) = if kind == 0 { (factor(rng), factor(rng)) } else { shared };
        let (scale_steps, offset_steps) = match kind {
            0 => ([1; 2], [1; 2]),
            1 => ([rng.i8(0..32); 2], [rng.i8(0..64); 2]),
            2 => [[rng.i8(-32..32), rng.i8(-32..32)]; 2].into(),
            _ => ([rng.i8(0..16), rng.i8(0..16)], [rng.i8(0..16), rng.i8(0..16)]),
        };
        CodedBlock { codes: [(); 32].map(|()| rng.u8(..) >> (8 - bits)), scale, offset, scale_steps, offset_steps }
    })
}

fn values(block: &CodedBlock) -> [f32; 32] {
    std::array::from_fn(|i| {
        block.scale.to_f32() * f32::from(block.scale_steps[i / 16]) * f32::from(block.codes[i])
            + block.offset.to_f32() * f32::from(block.offset_steps[i / 16])
    })
}

fn pack(cpu: &mut Cpu, blocks: &[Vec<CodedBlock>], bits: u8) -> Option<Matrix> {
    let part = Part { out_features: blocks.len(), read: &reader(blocks), bias: None };
    cpu.pack_coded(Fusion::Stacked(&[part]), 32 * blocks[0].len(), bits).unwrap()
}

#[test]
fn codes_multiply_as_their_values_do_to_the_bit() {
    let mut rng = Rng::with_seed(1);
    for mut cpu in cpus() {
        for bits in [2, 3, 4, 5, 6, 8] {
            let blocks = Vec::from_iter(
                (0..90).map(|column| (0..3).flat_map(|_| pair(&mut rng, bits, column / 16 % 4)).collect::<Vec<_>>()),
            );
            let table = Table::from_iter(blocks.iter().map(|column| column.iter().flat_map(values).collect()));
            let packed = pack(&mut cpu, &blocks, bits).unwrap();
            let coded = stored_and_mapped(&packed);
            assert_eq!(columns(&coded), table);
            let part = Part { out_features: 90, read: &reader(&table), bias: None };
            let plain = cpu.pack(Fusion::Stacked(&[part]), 192, Format::F32, None).unwrap();
            for count in [1, 2, 3, 4, 9] {
                let x = random(&mut rng, count, 192);
                assert!(
                    multiply(&mut cpu, &x, &coded) == multiply(&mut cpu, &x, &plain),
                    "{} {bits} {count}",
                    cpu.isa()
                );
            }
        }
    }
}

pub fn stored_and_mapped(matrix: &Matrix) -> Matrix {
    let mut file = tempfile::tempfile().unwrap();
    let (slabs, rest) = matrix.to_bytes();
    std::io::Write::write_all(&mut file, &[slabs, &rest].concat()).unwrap();
    Matrix::map(matrix.shape(), &Mapped::open(&file).unwrap()).unwrap()
}

#[test]
fn half_a_slab_is_padded_and_mixed_scales_are_declined() {
    let mut rng = Rng::with_seed(2);
    let mut cpu = Cpu::new(Isa::best(), 1).unwrap();
    let [block, _] = pair(&mut rng, 4, 0);
    assert_eq!(columns(&pack(&mut cpu, &[vec![block]], 4).unwrap()), [values(&block)]);
    assert!(pack(&mut cpu, &[0, 1].map(|kind| pair(&mut rng, 4, kind).to_vec()), 4).is_none());
}
