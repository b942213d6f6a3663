//! Integer dot products, on top of the vector layer. They are an extension of their own on most processors.

use super::Simd;

/// Holding a value of an implementing type proves that the processor has its instructions.
pub(crate) trait Dot: Copy + Send + Sync {
    type Simd: Simd;
    /// Whether [`Dot::dot`] takes 128 off each weight.
    const CENTRES: bool;

    fn simd(self) -> Self::Simd;

    /// Runs `kernel`, compiled for these instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Adds to each lane of `sums` the products of its four bytes of `weights` (unsigned, not 0)
    /// and of `x` (signed, not -128).
    fn dot(self, sums: Bits<Self>, weights: Bits<Self>, x: Bits<Self>) -> Bits<Self>;

    /// The same for weights below 128, which are never centred.
    fn dot_small(self, sums: Bits<Self>, weights: Bits<Self>, x: Bits<Self>) -> Bits<Self>;
}

pub(crate) type Bits<D> = <<D as Dot>::Simd as Simd>::Bits;

/// Evaluates `$kernel` with `$dot` bound to the best [`Dot`] value that goes with `$isa`.
macro_rules! dispatch_dot {
    ($isa:expr, |$dot:ident| $kernel:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx512(simd) => match simd.vnni() {
                Ok($dot) => $crate::simd::dot::enter_dot!($dot, $kernel),
                Err($dot) => $crate::simd::dot::enter_dot!($dot, $kernel),
            },
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx2($dot) => $crate::simd::dot::enter_dot!($dot, $kernel),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Detected::Neon(simd) => match simd.dot_product() {
                Ok($dot) => $crate::simd::dot::enter_dot!($dot, $kernel),
                Err($dot) => $crate::simd::dot::enter_dot!($dot, $kernel),
            },
            $crate::simd::Detected::Portable($dot) => $crate::simd::dot::enter_dot!($dot, $kernel),
        }
    };
}

/// Evaluates `$kernel` in a function of its own, compiled for the instructions of `$dot`.
macro_rules! enter_dot {
    ($dot:ident, $kernel:expr) => {
        $crate::simd::dot::Dot::enter(
            $dot,
            #[inline(always)]
            || $kernel,
        )
    };
}
pub(crate) use {dispatch_dot, enter_dot};
