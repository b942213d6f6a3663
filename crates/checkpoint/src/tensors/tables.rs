//! GGUF's types whose 4-bit codes stand for entries of a table.

use std::array::from_fn;

use half::f16;
use tailrace_backend::scheme::{Levels, ScaleType, ScaledBlock, Scheme, widen_e8m0};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TableQuant {
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

impl TableQuant {
    /// The weights that are stored together, and their bytes.
    pub fn unit(self) -> (usize, usize) {
        match self {
            Self::Iq4Nl => (32, 18),
            Self::Iq4Xs => (256, 136),
            Self::Mxfp4 => (32, 17),
        }
    }

    pub fn scheme(self) -> Scheme {
        let (levels, scale) = match self {
            Self::Iq4Nl => (Levels::NonLinear, ScaleType::F16),
            Self::Iq4Xs => (Levels::NonLinear, ScaleType::Steps),
            Self::Mxfp4 => (Levels::E2m1, ScaleType::E8m0),
        };
        Scheme { levels, scale, group: 32, has_zeros: false, is_reordered: false }
    }

    /// The blocks of these whole units.
    pub fn blocks(self, bytes: &[u8]) -> impl Iterator<Item = ScaledBlock> {
        let (weights, size) = self.unit();
        bytes.chunks_exact(size).flat_map(move |unit| (0..weights / 32).flat_map(move |group| self.group(unit, group)))
    }

    /// A group's first 16 codes are the low nibbles of its 16 bytes, and the rest are the high nibbles.
    fn group(self, unit: &[u8], group: usize) -> [ScaledBlock; 2] {
        let half = || f16::from_le_bytes([unit[0], unit[1]]).to_f32();
        let (codes_at, scale, factor) = match self {
            Self::Iq4Nl => (2, half(), 1.0),
            Self::Iq4Xs => {
                let low = unit[4 + group / 2] >> (group % 2 * 4) & 15;
                let high = unit[2 + group / 4] >> (group % 4 * 2) & 3;
                (8 + 16 * group, f32::from(low | high << 4) - 32.0, half())
            }
            Self::Mxfp4 => (1, widen_e8m0(unit[0]), 1.0),
        };
        let bytes = &unit[codes_at..][..16];
        [0, 4].map(|shift| ScaledBlock { codes: from_fn(|i| bytes[i] >> shift & 15), zero: 0, scale, factor })
    }
}
