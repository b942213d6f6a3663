//! The kernels' names, arguments and source. What both languages must agree on is declared once, here.

mod arguments;
mod layout;

use tailrace_backend::{BLOCK_TOKENS, ConvSpec, MAX_BIASED_DISTANCE};

pub(crate) use self::arguments::*;
pub(crate) use self::layout::{Field, Kernel};

/// Declares constants for both languages, and `sizes` for CUDA.
macro_rules! sizes {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)+) => {
        $($(#[$doc])* pub(crate) const $name: usize = $value;)+

        fn sizes() -> String {
            [$(format!("constexpr int {} = {};\n", stringify!($name), $name)),+].concat()
        }
    };
}

sizes! {
    /// A matrix's sizes, and the rows of activations, are padded to a multiple of this.
    GROUP = 64;
    /// With more threads for a row, each would have too few registers.
    ROW_THREADS = 640;
    PRODUCT_WARPS = 8;
    /// A block of a product takes this many rows: few for decoding, and more for a prompt's experts.
    LOW_TILE = 16;
    TALL_TILE = 64;
    TALL_WARPS = 4;
    /// Rows and columns are scaled to a length of 2 to these powers, or up to twice that. By Cauchy-Schwarz a sum is
    /// then below 2^29, and once it is divided by `NARROWING` it fits in f16.
    ROW_EXPONENT = 13;
    COLUMN_EXPONENT = 14;
    NARROWING = 1 << 14;
    SHRINK_WARPS = 8;
    /// As many as a config may have.
    MOST_EXPERTS = 4096;
    /// A block of the attention kernels has this many warps.
    HEAD_WARPS = 4;
    /// One warp's registers hold at most this many of a head's values.
    MOST_VALUES = 128;
    /// The widest head, which shared memory must hold. Latent attention's are 576 wide.
    MOST_HEAD_DIM = 768;
    /// One warp of an indexer scores the groups of this many KV blocks.
    SCORED_BLOCKS = 4;
    BIASED_DISTANCE = MAX_BIASED_DISTANCE;
    /// A convolution's task has this many rows, so that the next does not reach back before its segment.
    CONV_ROWS = ConvSpec::MAX_REACH + 1;
    /// The words that come back for each row of logits, before any list of the likeliest tokens.
    RESULT_WORDS = 4;
}

/// Declares enums for both languages, and `ENUMS` for CUDA.
macro_rules! enums {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident = $constant:ident),+ $(,)? })+) => {
        $($(#[$doc])* #[derive(Clone, Copy, Debug, PartialEq)] pub(crate) enum $name { $($variant),+ })+

        const ENUMS: &str = concat!($("enum { ", $(stringify!($constant), ", ",)+ "};\n",)+);
    };
}

enums! {
    /// How a matrix's codes stand for their levels.
    Coding { F16 = F16, Bytes = BYTES, E4m3 = E4M3, Nibbles = NIBBLES }
    Activation {
        None = NO_ACTIVATION, Silu = SILU, Gelu = GELU, GeluTanh = GELU_TANH, Relu = RELU, ReluSquared = RELU_SQUARED,
        Tanh = TANH, ClampedSwiglu = CLAMPED_SWIGLU,
    }
    GateFunction {
        Identity = GATE_IDENTITY, Sigmoid = GATE_SIGMOID, Silu = GATE_SILU, GeluTanh = GATE_GELU_TANH,
        SigmoidOfRoot = GATE_SIGMOID_OF_ROOT,
    }
    /// How the CPU has packed a matrix.
    Packing {
        F32 = FROM_F32, F16 = FROM_F16, Bf16 = FROM_BF16, Bf16In12 = FROM_BF16_IN_12, Integers = FROM_INTEGERS,
        Scaled = FROM_SCALED,
    }
    ScaleType {
        F32 = SCALE_F32, F16 = SCALE_F16, Bf16 = SCALE_BF16, E8m0 = SCALE_E8M0, E4m3 = SCALE_E4M3, Steps = STEPS,
        NibbleSteps = NIBBLE_STEPS,
    }
    Offsets { None = NO_OFFSETS, ZeroPoints = ZERO_POINTS, Minimums = MINIMUMS }
}

impl Coding {
    pub fn pick<T: Copy>(self, of_each: [T; 4]) -> T {
        of_each[self as usize]
    }
}

/// Returns the threads of a block in which each has `per_thread` of `count` items, if the block can be so large.
pub(crate) fn block_threads(count: usize, per_thread: usize, most: usize) -> usize {
    count.div_ceil(per_thread).next_multiple_of(32).clamp(32, most)
}

/// Returns the grid and the threads of a kernel that has a thread for each column of each row.
pub(crate) fn by_column(rows: usize, columns: usize, most_threads: usize) -> ([usize; 3], usize) {
    let threads = block_threads(columns, 1, most_threads);
    ([rows, columns.div_ceil(threads), 1], threads)
}

/// Returns the grid and the threads of a kernel of `rows.cu`.
pub(crate) fn by_row(rows: usize, width: usize) -> ([usize; 3], usize) {
    ([rows, 1, 1], block_threads(width, 8, ROW_THREADS))
}

/// Returns the source of all kernels as one file, with no includes.
pub(crate) fn source() -> String {
    let limit = tailrace_backend::Adjustment::LIMIT;
    [
        include_str!("../../cuda/platform.cu"),
        &format!(
            "typedef i32 flag;\nconstexpr int BLOCK_TOKENS = {BLOCK_TOKENS};\nconstexpr f32 LOGIT_LIMIT = {limit:e}f;\n"
        ),
        &sizes(),
        ENUMS,
        include_str!("../../cuda/common.cu"),
        &declarations(),
        include_str!("../../cuda/selection.cu"),
        include_str!("../../cuda/epilogue.cu"),
        include_str!("../../cuda/rows.cu"),
        include_str!("../../cuda/columns.cu"),
        include_str!("../../cuda/weights.cu"),
        include_str!("../../cuda/unpack.cu"),
        include_str!("../../cuda/matrices.cu"),
        include_str!("../../cuda/experts.cu"),
        include_str!("../../cuda/low_rank.cu"),
        include_str!("../../cuda/kv_cache.cu"),
        include_str!("../../cuda/attention.cu"),
        include_str!("../../cuda/indexer.cu"),
        include_str!("../../cuda/recurrent.cu"),
        include_str!("../../cuda/sampling.cu"),
    ]
    .concat()
}
