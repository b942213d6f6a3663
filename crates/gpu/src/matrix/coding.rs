//! What each of the CPU's formats becomes on a GPU.

use std::array::from_fn;

use tailrace_backend::scheme::{self, DOUBLED_E2M1, Levels, NON_LINEAR, Scheme};
use tailrace_kernels::{Format, INT4_LEVELS, Shape};

use crate::driver::Address;
use crate::kernels::{Coding, GROUP, Offsets, Packing, ScaleType, Unpack, Weights};

/// This many depths share a scale, at the least.
const QUARTER: usize = GROUP / 4;
/// Each part of a matrix starts at a multiple of this, as cuBLAS likes.
const ALIGN: usize = 256;
/// The kernels read an E4M3 code as this many times less than its value.
const E4M3_PER_F16: f32 = 256.0;

/// A matrix of one format, before it has any memory.
pub(super) struct Layout {
    pub coding: Coding,
    /// Its sizes and its formats. No address is set.
    unpack: Unpack,
    has_factors: bool,
    has_order: bool,
}

impl Layout {
    pub fn of(Shape { format, out_features, in_features, .. }: Shape) -> Self {
        let (coding, mut unpack) = match format {
            Format::F32 => floats(Packing::F32),
            Format::F16 => floats(Packing::F16),
            Format::Bf16 => floats(Packing::Bf16),
            Format::Bf16In12 => floats(Packing::Bf16In12),
            Format::Int8 => integers(Coding::Bytes, 8),
            Format::Int4 => integers(Coding::Nibbles, 4),
            Format::Scaled(scheme) => scaled(scheme),
            Format::Coded(_) | Format::Sections { .. } => unreachable!("those are first decoded, or taken apart"),
        };
        unpack.weights.groups = in_features.div_ceil(GROUP);
        unpack.weights.columns = out_features.next_multiple_of(GROUP);
        let has_order = matches!(format, Format::Scaled(scheme) if scheme.is_reordered);
        Self { coding, unpack, has_factors: format.is_integer(), has_order }
    }

    pub fn columns(&self) -> usize {
        self.unpack.weights.columns
    }

    /// The sizes of its codes, scales, offsets, factors and order.
    fn part_bytes(&self) -> [usize; 5] {
        let Weights { groups, columns, scale_shift, .. } = self.unpack.weights;
        let depths = groups * GROUP;
        let scales = columns * depths / (QUARTER << scale_shift) * size_of::<u16>();
        [
            (true, columns * depths * self.coding.pick([16, 8, 8, 4]) / 8),
            (self.coding != Coding::F16, scales),
            (self.unpack.offsets != Offsets::None as usize, scales),
            (self.has_factors, depths * size_of::<f32>()),
            (self.has_order, depths * size_of::<u32>()),
        ]
        .map(|(is_present, bytes)| if is_present { bytes.next_multiple_of(ALIGN) } else { 0 })
    }

    pub fn bytes(&self) -> usize {
        self.part_bytes().iter().sum()
    }

    /// Lays its parts out from `start` on.
    pub fn at(&self, mut start: Address) -> Unpack {
        let [codes, scales, offsets, factors, order] = self.part_bytes().map(|bytes| {
            let address = if bytes > 0 { start } else { Address::NULL };
            start = start.plus::<u8>(bytes);
            address
        });
        Unpack { weights: Weights { codes, scales, offsets, factors, order, ..self.unpack.weights }, ..self.unpack }
    }
}

fn floats(packing: Packing) -> (Coding, Unpack) {
    (Coding::F16, Unpack { format: packing as usize, ..Unpack::default() })
}

/// `int8` and `int4`, which have an f16 scale for each group.
fn integers(coding: Coding, code_bits: usize) -> (Coding, Unpack) {
    let unpack = Unpack {
        weights: Weights { scale_shift: 2, ..with_levels(INT4_LEVELS) },
        format: Packing::Integers as usize,
        code_bits,
        scale_type: ScaleType::F16 as usize,
        middle_code: 128,
        level_unit: 1.0,
        ..Unpack::default()
    };
    (coding, unpack)
}

fn scaled(scheme: Scheme) -> (Coding, Unpack) {
    let middle_code = scheme.levels.zero();
    let (coding, levels, level_unit) = match scheme.levels {
        Levels::Integer(..=4) => (Coding::Nibbles, from_fn(|code| code as i8 - middle_code as i8), 1.0),
        Levels::Integer(_) => (Coding::Bytes, [0; 16], 1.0),
        Levels::E2m1 => (Coding::Nibbles, DOUBLED_E2M1, 0.5),
        Levels::NonLinear => (Coding::Nibbles, NON_LINEAR, 1.0),
        Levels::E4m3 => (Coding::E4m3, [0; 16], E4M3_PER_F16),
    };
    let scale_type = match scheme.scale {
        scheme::ScaleType::F32 => ScaleType::F32,
        scheme::ScaleType::F16 => ScaleType::F16,
        scheme::ScaleType::Bf16 => ScaleType::Bf16,
        scheme::ScaleType::E8m0 => ScaleType::E8m0,
        scheme::ScaleType::E4m3 => ScaleType::E4m3,
        scheme::ScaleType::Steps => ScaleType::Steps,
        scheme::ScaleType::NibbleSteps => ScaleType::NibbleSteps,
    };
    let offsets = match scheme.offsets {
        scheme::Offsets::None => Offsets::None,
        scheme::Offsets::ZeroPoints => Offsets::ZeroPoints,
        scheme::Offsets::Minimums => Offsets::Minimums,
    };
    let unpack = Unpack {
        weights: Weights { scale_shift: (usize::from(scheme.group) / QUARTER).ilog2() as usize, ..with_levels(levels) },
        format: Packing::Scaled as usize,
        code_bits: scheme.levels.bits().into(),
        scale_type: scale_type as usize,
        offsets: offsets as usize,
        middle_code: middle_code.into(),
        level_unit,
        ..Unpack::default()
    };
    (coding, unpack)
}

fn with_levels(levels: [i8; 16]) -> Weights {
    let table = u128::from_le_bytes(levels.map(|level| level as u8 ^ 0x80));
    Weights { low_levels: table as u64, high_levels: (table >> 64) as u64, ..Weights::default() }
}
