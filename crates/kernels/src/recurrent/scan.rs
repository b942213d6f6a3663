//! The linear recurrence of Gated DeltaNet (Yang et al., 2024) and of Mamba-2 (Dao and Gu, 2024).
//!
//! The columns of a state are independent, so a task takes a strip of 64 through a whole segment. The strip stays in
//! the L1 cache, lanes run across its columns, and there is no horizontal sum. One pass over it serves a token: it
//! updates the state, reads the output, and reads what the delta rule needs for the next token.

use std::ops::Range;

use tailrace_backend::{ScanLayer, ScanRule, ScanSpec, StateSegment};

use super::{Layout, RecurrentStates, strips_per_key_head};
use crate::Cpu;
use crate::pool::Disjoint;
use crate::rows::{Line, Rows, SharedRows, WIDTH};
use crate::simd::{Simd, dispatch, from_fn, prefetch};

/// A decay below `e` to this power counts as 0, which keeps subnormal numbers out of the state.
const LEAST_LOG_DECAY: f32 = -44.0;

impl Cpu {
    /// See [`ScanSpec`] and [`ScanRule`].
    pub fn scan<'a>(
        &mut self,
        states: &mut RecurrentStates,
        layer: ScanLayer<'_, Rows>,
        segments: impl Iterator<Item = StateSegment<'a>> + Clone + Sync,
        qkv: &Rows,
        gates: &Rows,
        out: &mut Rows,
    ) {
        let spec = states.spec.scan.expect("the group has a scan");
        assert!(qkv.width() == spec.qkv_size() && out.width() == spec.values_size());
        assert!(spec.key_dim <= ScanSpec::MAX_KEY_DIM && layer.index < states.spec.layers);
        out.reset(qkv.count());
        let layout = Layout::new(states.spec);
        let states = Disjoint::new(states.lines.lines_mut());
        let job = ScanJob { spec, layout, layer, qkv, gates, states, out: out.share() };
        let isa = self.isa;
        let strips = spec.key_heads * strips_per_key_head(spec);
        self.pool.run(segments.clone().count() * strips, |task| {
            let segment = segments.clone().nth(task / strips).expect("the tasks were counted from the segments");
            let strip = job.strip(task % strips);
            // SAFETY: no two tasks have the same strip of the same segment, and a slot is saved to by one segment
            // alone, and read by no other.
            dispatch!(isa, |s| unsafe { job.run(s, &segment, &strip) })
        });
    }
}

struct ScanJob<'a> {
    spec: ScanSpec,
    layout: Layout,
    layer: ScanLayer<'a, Rows>,
    qkv: &'a Rows,
    gates: &'a Rows,
    states: Disjoint<'a, Line>,
    out: SharedRows<'a>,
}

/// Up to 64 columns of a layer's state, which share a key head.
struct Strip {
    index: usize,
    /// Its columns among all values.
    columns: Range<usize>,
    /// Where its query, its key and its values start in a row of `qkv`.
    query: usize,
    key: usize,
    values: usize,
}

/// What one token does to a strip: `S = decay * S + key updateᵀ`.
struct Token<'a> {
    decay: &'a Line,
    update: &'a Line,
    key: &'a [f32],
    query: &'a [f32],
    next_key: &'a [f32],
}

impl ScanJob<'_> {
    fn strip(&self, index: usize) -> Strip {
        let per_head = strips_per_key_head(self.spec);
        let head = index / per_head;
        let head_width = self.spec.values_size() / self.spec.key_heads;
        let first = head * head_width + index % per_head * WIDTH;
        let keys_size = self.spec.keys_size();
        let [queries, keys, values] = match self.layer.rule {
            ScanRule::GatedDelta => [0, keys_size, 2 * keys_size],
            ScanRule::Mamba2 { .. } => [self.spec.values_size() + keys_size, self.spec.values_size(), 0],
        };
        Strip {
            index,
            columns: first..(first + WIDTH).min((head + 1) * head_width),
            query: queries + head * self.spec.key_dim,
            key: keys + head * self.spec.key_dim,
            values: values + first,
        }
    }

    /// # Safety
    /// No other task writes this strip of the segment's rows or slots, or reads that of the slots it saves to.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, s: S, segment: &StateSegment<'_>, strip: &Strip) {
        let place = |slot| self.layout.scan_strip(slot, self.layer.index, strip.index);
        // The state is stepped in the slot where it is to end. In decoding, that is where it already lies.
        let last_save = segment.saves.iter().rfind(|save| save.num_rows == segment.rows.len());
        let own = last_save.expect("a segment saves its last state").slot;
        // SAFETY: passed on to the caller. The other slices are of other slots.
        let state = unsafe { self.states.slice(place(own)) };
        match segment.source {
            None => state.fill(Line::ZERO),
            Some(source) if source == own => {}
            // SAFETY: as above.
            Some(source) => state.copy_from_slice(unsafe { self.states.shared(place(source)) }),
        }

        let mut buffers = [[0.0; ScanSpec::MAX_KEY_DIM]; 3];
        let [query, mut key, mut next_key] = buffers.each_mut().map(|buffer| &mut buffer[..self.spec.key_dim]);
        self.qkv.read(segment.rows.start, strip.key, next_key);
        let is_delta = matches!(self.layer.rule, ScanRule::GatedDelta);
        let mut recalled = if is_delta { recall(s, state, next_key) } else { Line::ZERO };

        for (num_rows, row) in (1..).zip(segment.rows.clone()) {
            std::mem::swap(&mut key, &mut next_key);
            self.qkv.read(row, strip.query, query);
            if row + 1 < segment.rows.end {
                self.qkv.read(row + 1, strip.key, next_key);
            }
            let values = self.qkv.line(row, strip.values, strip.columns.len());
            let [decay, strength, skip] = self.head_factors(row, strip);
            let update =
                strength.times(s, &if is_delta { values.minus(s, &decay.times(s, &recalled)) } else { values });

            let token = Token { decay: &decay, update: &update, key, query, next_key };
            let output;
            [output, recalled] = match (is_delta && row + 1 < segment.rows.end, num_rows == 1) {
                (true, _) => step::<S, true, false>(s, state, &token),
                (false, true) => step::<S, false, true>(s, state, &token),
                (false, false) => step::<S, false, false>(s, state, &token),
            };
            let output = output.plus(s, &skip.times(s, &values));
            // SAFETY: passed on to the caller.
            unsafe { self.out.write(row, strip.columns.start, &output[..strip.columns.len()]) };

            for save in segment.saves.iter().filter(|save| save.num_rows == num_rows && save.slot != own) {
                // SAFETY: as above.
                unsafe { self.states.slice(place(save.slot)) }.copy_from_slice(state);
            }
        }
    }

    /// Each column's decay, the factor of its update, and that of its skip connection.
    #[inline(always)]
    fn head_factors(&self, row: usize, strip: &Strip) -> [Line; 3] {
        let ScanSpec { value_heads, value_dim, .. } = self.spec;
        let Range { start, end } = strip.columns;
        let mut lines = [Line::ZERO; 3];
        for head in start / value_dim..end.div_ceil(value_dim) {
            let a = self.gates.value(row, self.gates.width() - value_heads + head);
            let dt = softplus(a + self.layer.dt_bias.value(0, head));
            let (dt, strength, skip) = match self.layer.rule {
                ScanRule::GatedDelta => (dt, 1.0 / (1.0 + libm::expf(-self.gates.value(row, head))), 0.0),
                ScanRule::Mamba2 { skip, dt_limits: [least, most] } => {
                    let dt = dt.clamp(least, most);
                    (dt, dt, skip.value(0, head))
                }
            };
            let log_decay = -libm::expf(self.layer.a_log.value(0, head)) * dt;
            let decay = if log_decay < LEAST_LOG_DECAY { 0.0 } else { libm::expf(log_decay) };
            let columns = (head * value_dim).max(start) - start..((head + 1) * value_dim).min(end) - start;
            for (line, factor) in lines.iter_mut().zip([decay, strength, skip]) {
                line[columns.clone()].fill(factor);
            }
        }
        lines
    }
}

/// `ln(1 + e^x)`. Past 20 that is `x`, to f32's precision.
fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { libm::log1pf(libm::expf(x)) }
}

/// How many vectors of columns a pass takes. Each needs four registers.
const fn pass_vectors<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { 4 } else { 2 }
}

/// `Sᵀ key`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
fn recall<S: Simd>(s: S, state: &[Line], key: &[f32]) -> Line {
    let vectors = const { pass_vectors::<S>() };
    let mut recalled = Line::ZERO;
    for first in (0..WIDTH).step_by(vectors * S::LANES) {
        let mut sums = [s.splat(0.0); 4];
        for (line, &key) in state.iter().zip(key) {
            for vector in 0..vectors {
                sums[vector] = s.mul_add(s.read(&**line, first + vector * S::LANES), s.splat(key), sums[vector]);
            }
        }
        for vector in 0..vectors {
            s.write(&mut *recalled, first + vector * S::LANES, sums[vector]);
        }
    }
    recalled
}

/// Takes in one token. Returns `Sᵀ query`, and if it `RECALLS` also `Sᵀ next_key`, with the very bits of [`recall`].
///
/// A lone token's time goes into fetching its strip. So that step `PREFETCHES` the strip after it, which is the
/// thread's next task.
#[inline(always)]
fn step<S: Simd, const RECALLS: bool, const PREFETCHES: bool>(s: S, state: &mut [Line], token: &Token) -> [Line; 2] {
    let vectors = const { pass_vectors::<S>() };
    let next_strip = state.len();
    let mut results = [Line::ZERO; 2];
    for first in (0..WIDTH).step_by(vectors * S::LANES) {
        let column = |vector: usize| first + vector % vectors * S::LANES;
        let decay: [_; 4] = from_fn(
            #[inline(always)]
            |vector| s.read(&**token.decay, column(vector)),
        );
        let update: [_; 4] = from_fn(
            #[inline(always)]
            |vector| s.read(&**token.update, column(vector)),
        );
        let mut output = [s.splat(0.0); 4];
        let mut recalled = [s.splat(0.0); 4];
        for (((line, &key), &query), &next_key) in state.iter_mut().zip(token.key).zip(token.query).zip(token.next_key)
        {
            for vector in 0..vectors {
                if PREFETCHES && column(vector).is_multiple_of(16) {
                    prefetch(line.as_ptr().wrapping_add(next_strip * WIDTH + column(vector)).cast());
                }
                let kept = s.mul(s.read(&**line, column(vector)), decay[vector]);
                let value = s.mul_add(s.splat(key), update[vector], kept);
                s.write(&mut **line, column(vector), value);
                output[vector] = s.mul_add(value, s.splat(query), output[vector]);
                if RECALLS {
                    recalled[vector] = s.mul_add(value, s.splat(next_key), recalled[vector]);
                }
            }
        }
        for vector in 0..vectors {
            s.write(&mut *results[0], column(vector), output[vector]);
            s.write(&mut *results[1], column(vector), recalled[vector]);
        }
    }
    results
}
