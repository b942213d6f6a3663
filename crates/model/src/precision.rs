use std::fmt;
use std::str::FromStr;

use tailrace_arch::{MatrixSpec, Role};
use tailrace_checkpoint::Dtype;
use tailrace_kernels::{Format, Isa};

use crate::Error;

/// How much of a checkpoint's weights is kept: `--weights`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    #[default]
    Exact,
    Bf16,
    Int8,
    Int4,
}

impl Precision {
    /// These are all the precisions, largest first.
    pub const ALL: [Self; 4] = [Self::Exact, Self::Bf16, Self::Int8, Self::Int4];

    /// The instruction set to run on. Activations are rounded to bf16 only if this precision or `asked` says so.
    pub(crate) fn isa(self, asked: Option<Isa>) -> Isa {
        match self {
            Self::Exact => asked.unwrap_or_else(Isa::best),
            Self::Bf16 => asked.unwrap_or_else(Isa::best_for_bf16),
            Self::Int8 | Self::Int4 => asked.map_or_else(Isa::best, Isa::without_rounding),
        }
    }

    pub(crate) fn format(self, dtype: Dtype, matrix: &MatrixSpec) -> Format {
        let role = matrix.role;
        match (if matches!(role, Role::Small | Role::Table) { Self::Exact } else { self }, dtype) {
            (Self::Exact, Dtype::F32) => Format::F32,
            (Self::Exact, Dtype::F16) => Format::F16,
            (Self::Exact, Dtype::Quantized(quant)) => Format::Coded(quant.bits()),
            (Self::Exact, Dtype::Scaled(scheme)) => Format::Scaled(scheme),
            (Self::Exact | Self::Bf16, _) => Format::Bf16In12,
            // The vocabulary stays in int8, since its errors would go straight into the logits.
            (Self::Int4, _) if role != Role::Vocabulary && !matrix.keeps_8_bits => Format::Int4,
            (Self::Int8 | Self::Int4, _) => Format::Int8,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exact => "exact",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| Error::Settings(format!("--weights must be exact, bf16, int8 or int4; got `{name}`")))
    }
}
