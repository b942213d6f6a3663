//! Attention over one span of positions, and the merging of spans by online softmax (Milakov and Gimelshein, 2018).
//!
//! Spans are fixed, each is computed from nothing, and they are merged first to last. So a query
//! gets the same bits in prefill, where one task walks its spans, and in decode, where they are
//! spread over threads as in flash-decoding (Dao et al., 2023).

use std::ops::Range;

use super::cache::Past;
use crate::ahead::Ahead;
use crate::rows::{Line, Rows, WIDTH};
use crate::simd::{LaneSums, Simd, math};
use crate::tile::{self, Sums};

pub(super) const SPAN: usize = 256;
const SPAN_TILES: usize = SPAN / WIDTH;

#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub past: Past<'a>,
    pub index: usize,
}

/// The span to prefetch, dealt out evenly over the products of the present one.
struct Upcoming<'a> {
    span: Option<Span<'a>>,
    tile: usize,
    part: usize,
    /// Each tile is prefetched in this many parts.
    parts: usize,
}

impl Upcoming<'_> {
    #[inline(always)]
    fn next_part(&mut self) -> Ahead {
        let Some(Span { past, index }) = self.span else { return Ahead::NOTHING };
        let ahead = past.ahead(index * SPAN_TILES + self.tile, self.part, self.parts);
        self.part += 1;
        if self.part >= self.parts {
            self.part = 0;
            self.tile += 1;
        }
        ahead
    }
}

pub(super) struct Queries<'a, F, G> {
    pub rows: &'a Rows,
    /// The positions that each query attends to. Neither end falls from one query to the next.
    pub sees: F,
    /// In sparse attention, which of those positions each query keeps: a bit for each, in a word for each tile.
    pub selected: G,
    /// The soft cap on scores.
    pub cap: Option<f32>,
}

/// The state of an online softmax, which is not yet divided through. Scores are in base 2.
#[derive(Clone, Copy, Default)]
pub(super) struct SoftmaxState {
    max: f32,
    /// This is the sum of `2^(score - max)`. It is zero if the query sees no position of the span.
    sum: f32,
}

impl SoftmaxState {
    /// What the weighted values are divided by. A `sink` is one more score, which has no value.
    #[inline(always)]
    pub fn denominator(self, sink: Option<f32>) -> f32 {
        sink.map_or(self.sum, |sink| self.sum + libm::exp2f(sink - self.max))
    }
}

/// What some queries have gathered from one span or several.
#[derive(Clone)]
pub(super) struct PartialAttention {
    /// The weighted sums of values are `[query, dim]`.
    pub values: Rows,
    pub softmax: Box<[SoftmaxState]>,
}

impl PartialAttention {
    pub fn new(queries: usize, dim: usize) -> Self {
        Self {
            values: Rows::new(queries, dim.next_multiple_of(WIDTH)),
            softmax: vec![SoftmaxState::default(); queries].into(),
        }
    }

    /// Attends to one span, and prefetches the `next`.
    #[inline(always)]
    pub fn attend<'a, S: Simd>(
        &mut self,
        s: S,
        &Queries { rows: queries, ref sees, ref selected, cap }: &Queries<
            impl Fn(usize) -> Range<usize>,
            impl Fn(usize) -> Option<&'a [u64]>,
        >,
        Span { past, index: span }: Span,
        next: Option<Span>,
        scores: &mut Rows,
    ) {
        let within = |position: usize| position.saturating_sub(span * SPAN).min(SPAN);
        let in_span = |query| within(sees(query).start)..within(sees(query).end);
        let count = queries.count();
        let first_tile = span * SPAN_TILES;
        let positions = in_span(count - 1).end;
        let tiles = in_span(0).start / WIDTH..positions.div_ceil(WIDTH);
        let mode = |index| if index == 0 { Sums::Start } else { Sums::Continue };
        let mut upcoming = Upcoming { span: next, tile: 0, part: 0, parts: 2 * queries.strips() };
        scores.reset(count);
        self.values.reset(count);

        for tile in tiles.clone() {
            for strip in 0..queries.strips() {
                let keys = past.keys(first_tile + tile, strip);
                tile::multiply(
                    s,
                    queries.strip(strip),
                    keys,
                    scores.strip_mut(tile),
                    mode(strip),
                    upcoming.next_part(),
                );
            }
        }
        for query in 0..count {
            let mut visible = in_span(query);
            if let Some(selected) = selected(query).filter(|_| !visible.is_empty()) {
                visible = mask_unselected(scores, query, visible, &selected[first_tile..]);
            }
            self.softmax[query] = exponentiate(s, scores, query, visible, tiles.clone(), cap);
        }
        for tile in tiles.clone() {
            for strip in 0..queries.strips() {
                let values = past.values(first_tile + tile, strip, positions - tile * WIDTH);
                tile::multiply(
                    s,
                    scores.strip(tile),
                    values,
                    self.values.strip_mut(strip),
                    mode(tile - tiles.start),
                    upcoming.next_part(),
                );
            }
        }
    }

    /// Takes in the next span, and rescales both to their common maximum.
    #[inline(always)]
    pub fn merge(&mut self, next: &Self) {
        for query in 0..self.values.count() {
            let (old, new) = (self.softmax[query], next.softmax[query]);
            if new.sum == 0.0 {
                continue;
            }
            let shrink = libm::exp2f((-(old.max - new.max).abs()).max(-64.0));
            let (old_scale, new_scale) = if new.max > old.max { (shrink, 1.0) } else { (1.0, shrink) };
            self.softmax[query] =
                SoftmaxState { max: old.max.max(new.max), sum: old.sum * old_scale + new.sum * new_scale };
            for strip in 0..self.values.strips() {
                let total = &mut self.values.strip_mut(strip)[query];
                let part = &next.values.strip(strip)[query];
                total
                    .iter_mut()
                    .zip(part.iter())
                    .for_each(|(total, part)| *total = *total * old_scale + part * new_scale);
            }
        }
    }
}

/// Masks those of a query's `visible` scores that are not `selected`. Returns `visible`, or nothing if none is left.
#[inline(always)]
fn mask_unselected(scores: &mut Rows, query: usize, visible: Range<usize>, selected: &[u64]) -> Range<usize> {
    let selected = &selected[..visible.end.div_ceil(WIDTH)];
    for (tile, word) in selected.iter().enumerate() {
        for (bit, score) in scores.strip_mut(tile)[query].iter_mut().enumerate() {
            *score = if word >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
        }
    }
    if selected.iter().all(|&word| word == 0) { 0..0 } else { visible }
}

/// Replaces a query's `visible` scores by `2^(score - max)`, and the rest of `tiles` by zero.
#[inline(always)]
fn exponentiate<S: Simd>(
    s: S,
    scores: &mut Rows,
    query: usize,
    visible: Range<usize>,
    tiles: Range<usize>,
    cap: Option<f32>,
) -> SoftmaxState {
    let used = if visible.is_empty() { 0..0 } else { visible.start / WIDTH..visible.end.div_ceil(WIDTH) };
    for tile in tiles {
        let line = &mut scores.strip_mut(tile)[query];
        if !used.contains(&tile) {
            *line = Line::ZERO;
            continue;
        }
        if let Some(cap) = cap {
            for at in (0..WIDTH).step_by(S::LANES) {
                let capped = math::soft_cap(s, s.read(&**line, at), cap);
                s.write(&mut **line, at, capped);
            }
        }
        if visible.start > tile * WIDTH {
            line[..visible.start % WIDTH].fill(f32::NEG_INFINITY);
        }
        if visible.end < (tile + 1) * WIDTH {
            line[visible.end % WIDTH..].fill(f32::NEG_INFINITY);
        }
    }
    let mut max = s.splat(f32::NEG_INFINITY);
    for tile in used.clone() {
        let line = &scores.strip(tile)[query];
        for at in (0..WIDTH).step_by(2 * S::LANES) {
            max = s.max(s.max(s.read(&**line, at), s.read(&**line, at + S::LANES)), max);
        }
    }
    let max = s.max_lane(max);
    let mut sum = LaneSums::new(s);
    for tile in used.clone() {
        let line = &mut scores.strip_mut(tile)[query];
        sum.add_line(
            #[inline(always)]
            |at| {
                let weight = math::exp2(s, s.sub(s.read(&**line, at), s.splat(max)));
                s.write(&mut **line, at, weight);
                weight
            },
        );
    }
    SoftmaxState { max, sum: sum.total() }
}
