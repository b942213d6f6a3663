//! GGUF's quantised types, each taken apart into one common form.

use std::array::from_fn;

use half::f16;

pub(crate) const BLOCK: usize = 32;

/// Weight `i` is `scale * scale_steps[i / 16] * codes[i] + offset * offset_steps[i / 16]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    pub codes: [u8; BLOCK],
    pub scale: f16,
    pub offset: f16,
    pub scale_steps: [i8; 2],
    pub offset_steps: [i8; 2],
}

impl Block {
    pub(crate) fn values(&self) -> [f32; BLOCK] {
        let scales = self.scale_steps.map(|step| self.scale.to_f32() * f32::from(step));
        let offsets = self.offset_steps.map(|step| self.offset.to_f32() * f32::from(step));
        from_fn(|i| scales[i / 16] * f32::from(self.codes[i]) + offsets[i / 16])
    }

    fn new(codes: [u8; BLOCK], [scale, offset]: [f16; 2]) -> Self {
        Self { codes, scale, offset, scale_steps: [1; 2], offset_steps: [1; 2] }
    }

    /// With this code standing for zero.
    fn centred(codes: [u8; BLOCK], scale: f16, zero: f32, steps: [i8; 2]) -> Self {
        Self { codes, scale, offset: f16::from_f32(-zero * scale.to_f32()), scale_steps: steps, offset_steps: steps }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
}

impl Quant {
    /// Of a code.
    pub fn bits(self) -> u8 {
        match self {
            Self::Q2K => 2,
            Self::Q3K => 3,
            Self::Q4_0 | Self::Q4_1 | Self::Q4K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => 5,
            Self::Q6K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// The weights that are stored together, and their bytes.
    pub(super) fn unit(self) -> (usize, usize) {
        match self {
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
        }
    }

    /// The blocks of these whole units.
    pub(super) fn blocks(self, bytes: &[u8]) -> impl Iterator<Item = Block> {
        let (weights, size) = self.unit();
        bytes.chunks_exact(size).flat_map(move |unit| (0..weights / BLOCK).map(move |index| self.block(unit, index)))
    }

    fn block(self, unit: &[u8], index: usize) -> Block {
        let half = |at: usize| f16::from_le_bytes([unit[at], unit[at + 1]]);
        // The small types have a block's halves in the two nibbles of 16 bytes, and any fifth bits in a word.
        let nibbles = |at: usize| from_fn(|i| unit[at + i % 16] >> (i / 16 * 4) & 15);
        let fifths = |at: usize| from_fn(|i| unit[at + i / 8] >> (i % 8) & 1);
        // The K types have some bits of several blocks in each stretch of 32 bytes.
        let field = |at: usize, bits: usize, block: usize| {
            let (stretch, shift) = (&unit[at + block * bits / 8 * BLOCK..][..BLOCK], block * bits % 8);
            from_fn(|i| stretch[i] >> shift & ((1 << bits) - 1))
        };
        let join = |low: [u8; BLOCK], high: [u8; BLOCK], shift: u8| from_fn(|i| low[i] | high[i] << shift);
        let sixteens = [2 * index, 2 * index + 1];
        match self {
            Self::Q4_0 => Block::centred(nibbles(2), half(0), 8.0, [1; 2]),
            Self::Q4_1 => Block::new(nibbles(4), [half(0), half(2)]),
            Self::Q5_0 => Block::centred(join(nibbles(6), fifths(2), 4), half(0), 16.0, [1; 2]),
            Self::Q5_1 => Block::new(join(nibbles(8), fifths(4), 4), [half(0), half(2)]),
            Self::Q8_0 => Block::centred(from_fn(|i| unit[2 + i] ^ 0x80), half(0), 128.0, [1; 2]),
            Self::Q2K => Block {
                scale_steps: sixteens.map(|at| (unit[at] & 15) as i8),
                offset_steps: sixteens.map(|at| (unit[at] >> 4) as i8),
                ..Block::new(field(16, 2, index), [half(80), -half(82)])
            },
            Self::Q3K => {
                let step =
                    |at: usize| unit[96 + at % 8] >> (at / 8 * 4) & 15 | (unit[104 + at % 4] >> (at / 4 * 2) & 3) << 4;
                let codes = join(field(32, 2, index), field(0, 1, index), 2);
                Block::centred(codes, half(108), 4.0, sixteens.map(|at| step(at) as i8 - 32))
            }
            Self::Q4K | Self::Q5K => {
                let step = |which: usize| match index {
                    ..4 => unit[4 + 4 * which + index] & 63,
                    _ => unit[8 + index] >> (4 * which) & 15 | unit[4 * which + index] >> 6 << 4,
                };
                let codes = if self == Self::Q4K {
                    field(16, 4, index)
                } else {
                    join(field(48, 4, index), field(16, 1, index), 4)
                };
                Block {
                    scale_steps: [step(0) as i8; 2],
                    offset_steps: [step(1) as i8; 2],
                    ..Block::new(codes, [half(0), -half(2)])
                }
            }
            Self::Q6K => {
                // Here the first and third of four blocks share their bytes.
                let low = field(0, 4, index / 4 * 4 + index % 2 * 2 + index / 2 % 2);
                Block::centred(
                    join(low, field(128, 2, index), 4),
                    half(208),
                    32.0,
                    sixteens.map(|at| unit[192 + at] as i8),
                )
            }
        }
    }
}
