//! The portable path's fused multiply-add: `a * b + c` with one rounding, as the other instruction sets have it.

/// Other 64-bit processors have an instruction for it.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(super) fn mul_add(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
    std::array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
}

#[cfg(target_arch = "x86_64")]
pub(super) use in_f64::mul_add;

/// An x86 processor may lack the instruction, and `f32::mul_add` is then a slow library call for each lane.
///
/// The product of two f32 is exact in f64. The sum is rounded twice, to f64 and then to f32, which differs from
/// rounding once only if the first rounding lands halfway between two f32.
#[cfg(target_arch = "x86_64")]
mod in_f64 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    /// The bits of an f64 that a normal f32 has no room for, and their value halfway between two f32.
    const DROPPED_BITS: i32 = (1 << 29) - 1;
    const HALFWAY: i32 = 1 << 28;
    /// The upper word of the f64 that is the least normal f32. Below it, more bits are dropped.
    const LEAST_NORMAL: i32 = ((f32::MIN_POSITIVE as f64).to_bits() >> 32) as i32;

    #[inline(always)]
    pub fn mul_add(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        // SAFETY: SSE2 is part of x86-64, and a vector is exactly its four values.
        unsafe {
            let vector = |values| transmute::<[f32; 4], __m128>(values);
            transmute::<__m128, [f32; 4]>(mul_add_vectors(vector(a), vector(b), vector(c)))
        }
    }

    #[inline]
    #[target_feature(enable = "sse2")]
    fn mul_add_vectors(a: __m128, b: __m128, c: __m128) -> __m128 {
        let widen = |four| (_mm_cvtps_pd(four), _mm_cvtps_pd(_mm_movehl_ps(four, four)));
        let (a, b, c) = (widen(a), widen(b), widen(c));
        let products = (_mm_mul_pd(a.0, b.0), _mm_mul_pd(a.1, b.1));
        let mut sums = (_mm_add_pd(products.0, c.0), _mm_add_pd(products.1, c.1));
        if may_be_halfway(sums) {
            sums = (add_rounding_to_odd(products.0, c.0), add_rounding_to_odd(products.1, c.1));
        }
        _mm_movelh_ps(_mm_cvtpd_ps(sums.0), _mm_cvtpd_ps(sums.1))
    }

    /// Whether any of four sums is halfway between two normal f32, or lies among the subnormal ones.
    #[inline]
    #[target_feature(enable = "sse2")]
    fn may_be_halfway(sums: (__m128d, __m128d)) -> bool {
        let words = (_mm_castpd_ps(sums.0), _mm_castpd_ps(sums.1));
        let lower = _mm_castps_si128(_mm_shuffle_ps::<0b10_00_10_00>(words.0, words.1));
        let upper = _mm_castps_si128(_mm_shuffle_ps::<0b11_01_11_01>(words.0, words.1));
        let is_halfway = _mm_cmpeq_epi32(_mm_and_si128(lower, _mm_set1_epi32(DROPPED_BITS)), _mm_set1_epi32(HALFWAY));
        // Adding `i32::MAX` wraps every magnitude but zero, so that one comparison tests both ends of the range.
        let magnitude = _mm_and_si128(upper, _mm_set1_epi32(i32::MAX));
        let wrapped = _mm_add_epi32(magnitude, _mm_set1_epi32(i32::MAX));
        let is_subnormal = _mm_cmplt_epi32(wrapped, _mm_set1_epi32(LEAST_NORMAL.wrapping_add(i32::MAX)));
        _mm_movemask_epi8(_mm_or_si128(is_halfway, is_subnormal)) != 0
    }

    /// `a + b`, or if f64 cannot hold that, its neighbour whose last bit is 1. Such a number is never halfway
    /// between two f32, so it rounds as the exact sum would.
    #[cold]
    #[target_feature(enable = "sse2")]
    fn add_rounding_to_odd(a: __m128d, b: __m128d) -> __m128d {
        // Knuth's two-sum: `sum + error` is exact. The error is NaN if the sum is not finite.
        let sum = _mm_add_pd(a, b);
        let b_in_sum = _mm_sub_pd(sum, a);
        let a_in_sum = _mm_sub_pd(sum, b_in_sum);
        let error = _mm_add_pd(_mm_sub_pd(a, a_in_sum), _mm_sub_pd(b, b_in_sum));

        let error_size = _mm_andnot_pd(_mm_set1_pd(-0.0), error);
        let is_inexact = _mm_srli_epi64::<63>(_mm_castpd_si128(_mm_cmpgt_pd(error_size, _mm_setzero_pd())));
        let signs_differ = _mm_srli_epi64::<63>(_mm_castpd_si128(_mm_xor_pd(sum, error)));
        let towards_zero = _mm_sub_epi64(_mm_castpd_si128(sum), _mm_and_si128(is_inexact, signs_differ));
        _mm_castsi128_pd(_mm_or_si128(towards_zero, is_inexact))
    }
}

#[cfg(test)]
mod tests {
    use super::mul_add;

    #[track_caller]
    fn check(a: f32, b: f32, c: f32) {
        let expected = a.mul_add(b, c);
        for lane in 0..4 {
            let in_lane = |value| std::array::from_fn(|other| if other == lane { value } else { 1.0 });
            let actual = mul_add(in_lane(a), in_lane(b), in_lane(c))[lane];
            let is_same = actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
            assert!(is_same, "{a:e} * {b:e} + {c:e} is {expected:e}, not {actual:e}");
        }
    }

    #[test]
    fn rounds_once_where_rounding_twice_would_differ() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut num_differing = [0; 2];
        for _ in 0..20_000 {
            // The product falls short of half of the last place of `c`, by too little for f64 to hold beside `c`.
            let exponent = if rng.bool() { 0 } else { rng.u32(1..255) };
            let c = f32::from_bits(rng.u32(..2) << 31 | exponent << 23 | rng.u32(..1 << 23));
            let half_place = exponent.max(1) as i32 - 151;
            let nudge = rng.u8(1..) as f32 * f32::EPSILON;
            let a = (1.0 + nudge) * 2f32.powi(half_place / 2) * if rng.bool() { 1.0 } else { -1.0 };
            let b = (1.0 - nudge) * 2f32.powi(half_place - half_place / 2);
            check(a, b, c);
            let rounded_twice = (f64::from(a) * f64::from(b) + f64::from(c)) as f32;
            num_differing[usize::from(c.is_normal())] += usize::from(rounded_twice != a.mul_add(b, c));
        }
        assert!(num_differing.iter().all(|&count| count > 1000), "{num_differing:?}");
    }

    #[test]
    fn agrees_with_the_standard_library_on_any_values() {
        let edges = [0.0, 1e-45, f32::MIN_POSITIVE, 0.5, 1.0, 1.0 + f32::EPSILON, f32::MAX, f32::INFINITY, f32::NAN];
        let edges = Vec::from_iter(edges.into_iter().flat_map(|edge| [edge, -edge]));
        for &a in &edges {
            for &b in &edges {
                edges.iter().for_each(|&c| check(a, b, c));
            }
        }
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..50_000 {
            let [a, b, c] = [(); 3].map(|()| f32::from_bits(rng.u32(..)));
            check(a, b, c);
            // A bf16 weight leaves few enough bits that exact ties are common.
            check(f32::from_bits(rng.f32().to_bits() & 0xffff_0000), rng.f32() - 0.5, rng.f32() - 0.5);
        }
    }
}
