//! The kernels' names, arguments and source. What both languages must agree on is declared once, here.

use std::fmt::Write;

use tailrace_backend::BLOCK_TOKENS;
use tailrace_kernels::INT4_LEVELS;

use crate::driver::Address;

/// This many input features share a scale, and a matrix's sizes are padded to a multiple of it.
pub(crate) const GROUP: usize = 64;
pub(crate) const PRODUCT_WARPS: usize = 8;
/// A block of the attention kernels has this many warps.
pub(crate) const HEAD_WARPS: usize = 4;
/// One warp's registers hold at most this many of a head's values.
pub(crate) const MOST_VALUES: usize = 128;
/// The activations' names, in the order of their numbers from 1. Zero is none.
const ACTIVATIONS: [&str; 5] = ["SILU", "GELU", "GELU_TANH", "RELU", "TANH"];

/// A struct's bytes, as C lays them out.
#[derive(Clone, Copy, Hash)]
#[repr(C, align(8))]
pub(crate) struct Bytes {
    bytes: [u8; 128],
    len: usize,
}

impl Bytes {
    fn push<const N: usize>(&mut self, field: [u8; N]) {
        self.len = self.len.next_multiple_of(N) + N;
        self.bytes[self.len - N..self.len].copy_from_slice(&field);
    }

    pub fn words(self) -> impl Iterator<Item = u32> {
        (0..self.len / 4).map(move |word| u32::from_ne_bytes(self.bytes.as_chunks().0[word]))
    }
}

pub(crate) trait Struct {
    fn bytes(&self) -> Bytes;
}

/// A kernel that takes `A`.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<A>(pub usize, std::marker::PhantomData<A>);

macro_rules! field {
    (@type i32) => {
        usize
    };
    (@type f32) => {
        f32
    };
    (@type $pointer:ident) => {
        Address
    };
    (@bytes i32 $value:expr) => {
        i32::try_from($value).expect("sizes and counts are far below 2^31").to_ne_bytes()
    };
    (@bytes f32 $value:expr) => {
        $value.to_ne_bytes()
    };
    (@bytes $pointer:ident $value:expr) => {
        $value.0.to_ne_bytes()
    };
}

macro_rules! declare {
    ($($(#[$doc:meta])* struct $name:ident $(for $($kernel:ident),+)? {
        $($(#[$field_doc:meta])* $field:ident: $kind:ident $(<$item:ident>)?,)+
    })+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub $field: field!(@type $kind),)+
            }

            impl Struct for $name {
                fn bytes(&self) -> Bytes {
                    let mut bytes = Bytes { bytes: [0; _], len: 0 };
                    $(bytes.push(field!(@bytes $kind self.$field));)+
                    bytes
                }
            }

            $($(
                #[allow(non_upper_case_globals, reason = "it is the kernel's name")]
                pub(crate) const $kernel: Kernel<$name> = Kernel(Index::$kernel as usize, std::marker::PhantomData);
            )+)?
        )+

        #[allow(non_camel_case_types, reason = "they are the kernels' names")]
        enum Index { $($($($kernel,)+)?)+ }

        pub(crate) const NAMES: &[&str] = &[$($($(stringify!($kernel),)+)?)+];

        const DECLARATIONS: &str = concat!($(
            "struct ", stringify!($name), " { ", $(stringify!($kind $(<$item>)? $field), "; ",)+ "};\n",
        )+);
    };
}

declare! {
    struct Convert for convert {
        x: In<f32>,
        /// Only integer weights have these smoothing factors.
        factors: In<f32>,
        halves: Out<u32>,
        scales: Out<f32>,
        width: i32,
    }

    struct Normalise for normalise {
        x: In<f32>,
        weight: In<f32>,
        bias: In<f32>,
        out: Out<f32>,
        halves: Out<u32>,
        scales: Out<f32>,
        width: i32,
        epsilon: f32,
    }

    struct MoveRows for move_rows {
        x: In<f32>,
        from: In<i32>,
        to: In<i32>,
        weights: In<f32>,
        out: Out<f32>,
        width: i32,
        factor: f32,
        adds: i32,
    }

    struct FindPeak for find_peak {
        x: In<f32>,
        peaks: Out<u32>,
        width: i32,
    }

    struct Product for multiply_f16, multiply_int8, multiply_int4, store_sums {
        x: In<Octet>,
        row_scales: In<f32>,
        codes: In<u32>,
        group_scales: In<f16>,
        column_scales: In<f32>,
        bias: In<f32>,
        /// cuBLAS's results, `[row, columns]` from `first_column` on. Only `store_sums` reads them.
        sums: In<f32>,
        out: Out<f32>,
        first_column: i32,
        columns: i32,
        rows: i32,
        groups: i32,
        /// A row of `out` has this many values.
        width: i32,
        is_gated: i32,
        adds: i32,
        activation: i32,
        cap: f32,
    }

    struct Expand for expand_int8, expand_int4 {
        codes: In<u32>,
        group_scales: In<f16>,
        out: Out<Octet>,
        first_column: i32,
        groups: i32,
    }

    struct Embed for embed_f16, embed_int8, embed_int4 {
        ids: In<i32>,
        codes: In<u32>,
        group_scales: In<f16>,
        column_scales: In<f32>,
        factors: In<f32>,
        out: Out<f32>,
        groups: i32,
        hidden_size: i32,
    }

    /// One row of a batch.
    struct Token {
        position: i32,
        /// The KV block that the token's key and value go to.
        block: i32,
        /// The token attends to the positions `first_seen..end_seen`.
        first_seen: i32,
        end_seen: i32,
        /// Each of the token's queries has a partial result for each span.
        first_part: i32,
        spans: i32,
    }

    /// One warp's work, for each KV head. Queries are counted by row, and then within the KV head's group.
    struct WarpTask {
        first_query: i32,
        end_query: i32,
        /// The sequence's block table starts at this index of `tables`.
        table: i32,
        first_block: i32,
        end_block: i32,
        span: i32,
    }

    struct Rotate for rotate_heads {
        qkv: In<f32>,
        tokens: In<Token>,
        frequencies: In<f32>,
        query_norm: In<f32>,
        key_norm: In<f32>,
        queries: Out<f16>,
        cache: Out<f16>,
        query_heads: i32,
        kv_heads: i32,
        head_dim: i32,
        dim: i32,
        rope_pairs: i32,
        rotary_scale: f32,
        epsilon: f32,
    }

    struct Attend for attend_32, attend_64, attend_96, attend_128, attend_256 {
        tokens: In<Token>,
        tasks: In<WarpTask>,
        tables: In<i32>,
        queries: In<Octet>,
        cache: In<Octet>,
        parts: Out<f32>,
        kv_heads: i32,
        group: i32,
        score_scale: f32,
        /// The soft cap on scores, or zero if there is none.
        score_cap: f32,
    }

    struct Merge for merge_parts {
        tokens: In<Token>,
        parts: In<f32>,
        out: Out<f32>,
        kv_heads: i32,
        group: i32,
        head_dim: i32,
        dim: i32,
    }
}

/// Returns the number by which the kernels know an activation, and its cap.
pub(crate) fn activation(activation: tailrace_backend::Activation) -> (usize, f32) {
    use tailrace_backend::Activation::{ClampedSwiglu, Gelu, GeluTanh, Relu, ReluSquared, Silu, Tanh};
    match activation {
        Silu => (1, 0.0),
        Gelu => (2, 0.0),
        GeluTanh => (3, 0.0),
        Relu => (4, 0.0),
        Tanh { cap } => (5, cap),
        ReluSquared | ClampedSwiglu { .. } => unreachable!("a model with an optional op is refused as it loads"),
    }
}

/// Returns the source of all kernels as one file, with no includes.
pub(crate) fn source() -> String {
    let mut source = include_str!("../cuda/platform.cu").to_owned();
    let sizes = [
        ("GROUP", GROUP),
        ("BLOCK_TOKENS", BLOCK_TOKENS),
        ("PRODUCT_WARPS", PRODUCT_WARPS),
        ("HEAD_WARPS", HEAD_WARPS),
        ("MOST_VALUES", MOST_VALUES),
    ];
    for (name, value) in sizes.into_iter().chain(ACTIVATIONS.into_iter().zip(1..)) {
        _ = writeln!(source, "constexpr int {name} = {value};");
    }
    for (index, &bytes) in INT4_LEVELS.map(|level| level as u8 ^ 0x80).as_chunks().0.iter().enumerate() {
        _ = writeln!(source, "constexpr u32 LEVELS_{index} = {:#x};", u32::from_le_bytes(bytes));
    }
    source.extend([
        include_str!("../cuda/common.cu"),
        DECLARATIONS,
        include_str!("../cuda/rows.cu"),
        include_str!("../cuda/matrices.cu"),
        include_str!("../cuda/attention.cu"),
    ]);
    source
}
