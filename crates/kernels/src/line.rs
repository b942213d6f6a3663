//! Sixty-four values: the unit in which activations are stored and worked on.

use std::ops::{Deref, DerefMut};

use crate::simd::Simd;

/// A panel of weights and a strip of activations each have this many columns.
pub(crate) const WIDTH: usize = 64;

/// One row's values in one strip.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; WIDTH]);

impl Line {
    pub const ZERO: Self = Self([0.0; WIDTH]);

    /// `vector(column)` is the vector that starts at that column.
    #[inline(always)]
    pub fn from_vectors<S: Simd>(s: S, vector: impl Fn(usize) -> S::Floats) -> Self {
        let mut line = Self::ZERO;
        for at in (0..WIDTH).step_by(S::LANES) {
            s.write(&mut *line, at, vector(at));
        }
        line
    }

    #[inline(always)]
    pub fn plus<S: Simd>(&self, s: S, other: &Self) -> Self {
        Self::from_vectors(
            s,
            #[inline(always)]
            |at| s.add(s.read(&**self, at), s.read(&**other, at)),
        )
    }

    #[inline(always)]
    pub fn minus<S: Simd>(&self, s: S, other: &Self) -> Self {
        Self::from_vectors(
            s,
            #[inline(always)]
            |at| s.sub(s.read(&**self, at), s.read(&**other, at)),
        )
    }

    #[inline(always)]
    pub fn times<S: Simd>(&self, s: S, other: &Self) -> Self {
        Self::from_vectors(
            s,
            #[inline(always)]
            |at| s.mul(s.read(&**self, at), s.read(&**other, at)),
        )
    }

    #[inline(always)]
    pub fn scaled<S: Simd>(&self, s: S, factor: f32) -> Self {
        Self::from_vectors(
            s,
            #[inline(always)]
            |at| s.mul(s.read(&**self, at), s.splat(factor)),
        )
    }
}

impl Deref for Line {
    type Target = [f32; WIDTH];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Line {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
