//! Kernels that work on each row by itself.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::rows::{Rows, WIDTH};
use crate::simd::{LaneSums, Simd, dispatch, math};
use crate::{Cpu, Isa};

const ROWS_PER_TASK: usize = 16;

/// A row's largest value, at the first column that has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peak {
    pub column: usize,
    pub value: f32,
}

pub type Norm<'a> = tailrace_backend::Norm<'a, Rows>;

/// The RMSNorm of one head, which is too short to be worth vectors.
#[inline(always)]
pub(crate) fn norm_head(norm: Norm<'_>, values: &mut [f32]) {
    assert!(norm.bias.is_none());
    let squares: f32 = values.iter().map(|value| value * value).sum();
    let scale = 1.0 / (squares / values.len() as f32 + norm.epsilon).sqrt();
    let weights = norm.weight.lines().iter().flat_map(|line| line.iter());
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * weight);
}

impl Cpu {
    /// Norms the given rows of `x`.
    pub fn norm(&mut self, x: &Rows, rows: Range<usize>, Norm { weight, bias, epsilon }: Norm<'_>, out: &mut Rows) {
        assert!(x.width() == weight.width() && x.width() == out.width());
        out.reset(rows.len());
        let isa = self.isa;
        let out = out.share();
        let width = x.width() as f32;
        self.pool.run(rows.len().div_ceil(ROWS_PER_TASK), |task| {
            dispatch!(isa, |s| {
                for (to, from) in rows.clone().enumerate().skip(task * ROWS_PER_TASK).take(ROWS_PER_TASK) {
                    let mean = if bias.is_some() { sum_powers::<_, 1>(s, x, from, 0.0) / width } else { 0.0 };
                    let scale = 1.0 / (sum_powers::<_, 2>(s, x, from, mean) / width + epsilon).sqrt();
                    for strip in 0..x.strips() {
                        let x = &x.strip(strip)[from];
                        let weight = &weight.strip(strip)[0];
                        // SAFETY: each task has its own rows.
                        let out = unsafe { out.piece(to, strip * WIDTH, WIDTH) };
                        for (out, (x, weight)) in out.iter_mut().zip(x.iter().zip(weight.iter())) {
                            *out = (x - mean) * scale * weight;
                        }
                        if let Some(bias) = bias {
                            out.iter_mut().zip(bias.strip(strip)[0].iter()).for_each(|(out, bias)| *out += bias);
                        }
                    }
                }
            })
        });
    }
}

impl Isa {
    /// Finds the largest value. Returns `None` if any value is NaN or infinite.
    pub fn peak(self, values: &[f32]) -> Option<Peak> {
        dispatch!(self, |s| peak(s, values))
    }

    /// `ln(sum(e^value))`, given the largest of the values.
    pub fn log_sum_exp(self, values: &[f32], max: f32) -> f32 {
        dispatch!(self, |s| log_sum_exp(s, values, max))
    }
}

/// The sum of a row's distances from `centre`, or of their squares.
#[inline(always)]
fn sum_powers<S: Simd, const POWER: u32>(s: S, x: &Rows, row: usize, centre: f32) -> f32 {
    let mut sums = LaneSums::new(s);
    let mut centres = [centre; WIDTH];
    for strip in 0..x.strips() {
        if strip == x.width() / WIDTH {
            centres[x.width() % WIDTH..].fill(0.0);
        }
        let line = &x.strip(strip)[row];
        sums.add_line(
            #[inline(always)]
            |at| {
                let distance = s.sub(s.read(&**line, at), s.read(&centres, at));
                if POWER == 2 { s.mul(distance, distance) } else { distance }
            },
        );
    }
    sums.total()
}

#[inline(always)]
fn peak<S: Simd>(s: S, values: &[f32]) -> Option<Peak> {
    let (lines, rest) = values.as_chunks::<WIDTH>();
    let (mut best, mut best_start) = (f32::NEG_INFINITY, 0);
    // Zero times anything that is not finite is NaN.
    let mut poison = s.splat(0.0);
    let mut last = [f32::MIN; WIDTH];
    last[..rest.len()].copy_from_slice(rest);
    for (index, line) in lines.iter().chain([&last]).enumerate() {
        let mut max = s.splat(f32::NEG_INFINITY);
        let mut zeros = s.splat(0.0);
        for at in (0..WIDTH).step_by(S::LANES) {
            max = s.max(s.read(line, at), max);
            zeros = s.mul_add(s.read(line, at), s.splat(0.0), zeros);
        }
        poison = s.add(poison, zeros);
        let max = s.max_lane(max);
        if max > best {
            (best, best_start) = (max, index * WIDTH);
        }
    }
    let column = best_start + values[best_start..].iter().position(|&value| value == best)?;
    let mut lanes = [0.0; WIDTH];
    s.write(&mut lanes, 0, poison);
    let is_finite = lanes[..S::LANES].iter().all(|&lane| lane == 0.0);
    // `best` may be a zero of the other sign.
    is_finite.then_some(Peak { column, value: values[column] })
}

#[inline(always)]
fn log_sum_exp<S: Simd>(s: S, values: &[f32], max: f32) -> f32 {
    let (lines, rest) = values.as_chunks::<WIDTH>();
    let mut last = [f32::NEG_INFINITY; WIDTH];
    last[..rest.len()].copy_from_slice(rest);
    let mut total = 0.0;
    for line in lines.iter().chain([&last]) {
        let mut sums = LaneSums::new(s);
        sums.add_line(
            #[inline(always)]
            |at| math::exp2(s, s.mul(s.sub(s.read(line, at), s.splat(max)), s.splat(LOG2_E))),
        );
        total += f64::from(sums.total());
    }
    max + libm::log(total) as f32
}
