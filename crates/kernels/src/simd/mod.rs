//! The thin vector layer that every kernel is written over.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cache;
pub(crate) mod dot;
mod fused;
mod isa;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod mmla;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod reduction;
mod sixteen;
pub(crate) mod unit;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::avx512::Bf16Dot;
pub(crate) use self::cache::{choose_prefetch_level, prefetch, prefetch_each};
pub use self::isa::Isa;
pub(crate) use self::isa::{Detected, DetectedUnit, UnitProducts, dispatch, dispatch_dot, dispatch_unit, enter};
pub(crate) use self::reduction::LaneSums;
pub(crate) use self::sixteen::Sixteen;

/// Vector operations. Holding a value of an implementing type proves that the processor has them.
///
/// Each operation gives the same bits in every implementation, apart from the sign and payload of a NaN. None adds
/// across lanes, since the result would depend on their number: [`LaneSums`] does that.
///
/// The operations compile to single instructions only inside [`Simd::enter`], so whatever lies between that
/// call and them must be `#[inline(always)]`.
pub(crate) trait Simd: Copy + Send + Sync {
    /// A vector has this many 32-bit lanes: 4, 8 or 16.
    const LANES: usize;
    const REGISTERS: usize;
    /// Kernels have a tile of each height for this set. Those of the portable set would be most of the crate's code and
    /// of its build time, and gain little.
    const HAS_ALL_TILES: bool = true;
    type Floats: Copy;
    type Bits: Copy;

    /// Runs `kernel`, compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// # Safety
    /// `from` is readable for `LANES` values. No load or store needs alignment.
    unsafe fn load(self, from: *const f32) -> Self::Floats;
    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats;
    /// # Safety
    /// `from` is readable for `4 * LANES` bytes.
    unsafe fn load_bits(self, from: *const u8) -> Self::Bits;
    /// Widens a byte into each lane.
    ///
    /// # Safety
    /// `from` is readable for `LANES` bytes.
    unsafe fn load_u8(self, from: *const u8) -> Self::Bits;
    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load_u16(self, from: *const u16) -> Self::Bits;
    /// Widens two signed bytes into the halves of each lane.
    ///
    /// # Safety
    /// `from` is readable for `2 * LANES` bytes.
    unsafe fn load_i8_pairs(self, from: *const u8) -> Self::Bits;
    /// Loads E4M3 values, divided by 256: the f16 values that have their fields. Moving the fields straight into an f32
    /// would make subnormals, which are slow to multiply.
    ///
    /// # Safety
    /// `from` is readable for `LANES` bytes.
    unsafe fn load_e4m3(self, from: *const u8) -> Self::Floats;
    /// # Safety
    /// `to` is writable for `LANES` values.
    unsafe fn store(self, to: *mut f32, value: Self::Floats);
    /// Rounds to the nearest f16.
    ///
    /// # Safety
    /// `to` is writable for `LANES` values.
    unsafe fn store_f16(self, to: *mut u16, value: Self::Floats);
    /// Stores the low half of each lane.
    ///
    /// # Safety
    /// `to` is writable for `LANES` values.
    unsafe fn store_u16(self, to: *mut u16, value: Self::Bits);
    /// Stores the low byte of each lane.
    ///
    /// # Safety
    /// `to` is writable for `LANES` bytes.
    unsafe fn store_u8(self, to: *mut u8, value: Self::Bits);

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `if a > b { a } else { b }`: with a NaN on either side, `b`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `if a < b { a } else { b }`: with a NaN on either side, `b`.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `if a < b { 0.0 } else { value }`.
    fn zero_if_less(self, a: Self::Floats, b: Self::Floats, value: Self::Floats) -> Self::Floats;
    /// The largest lane. With a NaN among them the result is unspecified, as is the sign of a zero.
    fn max_lane(self, value: Self::Floats) -> f32;
    /// Lane `i` gets lane `i ^ distance`, for a constant `distance` below `LANES`.
    fn swap_lanes(self, value: Self::Floats, distance: usize) -> Self::Floats;

    fn splat_bits(self, value: u32) -> Self::Bits;
    /// Each lane's signed integer, as a float.
    fn convert(self, integers: Self::Bits) -> Self::Floats;
    fn to_bits(self, value: Self::Floats) -> Self::Bits;
    fn to_floats(self, bits: Self::Bits) -> Self::Floats;
    fn and(self, bits: Self::Bits, mask: u32) -> Self::Bits;
    fn or(self, a: Self::Bits, b: Self::Bits) -> Self::Bits;
    fn shift_left(self, bits: Self::Bits, count: u32) -> Self::Bits;
    fn shift_right(self, bits: Self::Bits, count: u32) -> Self::Bits;
    /// Replaces each byte, which must be under 16, by that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::Bits) -> Self::Bits;
    /// Within every 16 bytes, alternates the first eight bytes of `a` and of `b`.
    fn zip_low(self, a: Self::Bits, b: Self::Bits) -> Self::Bits;
    /// Within every 16 bytes, alternates the last eight bytes of `a` and of `b`.
    fn zip_high(self, a: Self::Bits, b: Self::Bits) -> Self::Bits;

    /// Has the compiler finish `value` here. Left alone, it may interleave a tile's steps until they no longer fit its
    /// registers.
    #[inline(always)]
    fn settle(self, value: Self::Floats) -> Self::Floats {
        value
    }

    #[inline(always)]
    fn abs(self, value: Self::Floats) -> Self::Floats {
        self.to_floats(self.and(self.to_bits(value), 0x7fff_ffff))
    }

    /// The vector that starts at `values[at]`.
    #[inline(always)]
    fn read(self, values: &[f32], at: usize) -> Self::Floats {
        // SAFETY: the slicing checks the bounds.
        unsafe { self.load(values[at..at + Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn write(self, values: &mut [f32], at: usize, value: Self::Floats) {
        // SAFETY: the slicing checks the bounds.
        unsafe { self.store(values[at..at + Self::LANES].as_mut_ptr(), value) }
    }
}

/// Implements [`Simd`] methods, each as one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    (unsafe: $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves the instruction set, and the caller vouches for the pointer.
            unsafe { $body }
        }
    )*};
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves the instruction set.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Unlike the standard library's, this is always inlined, and so compiled for the chosen instructions.
#[inline(always)]
pub(crate) fn from_fn<T: Copy, const N: usize>(value: impl Fn(usize) -> T) -> [T; N] {
    let mut values = [value(0); N];
    for (index, slot) in values.iter_mut().enumerate() {
        *slot = value(index);
    }
    values
}
