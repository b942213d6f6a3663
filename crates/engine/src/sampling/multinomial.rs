//! Temperature, top-k, top-p, min-p and typical, then the draw. Nothing sorts more than a few tokens.
//!
//! Each filter keeps the tokens that tie with its last.

use std::f32::consts::LN_2;

use tailrace_backend::Filters;

use super::logits_processor::largest;

/// A token this many powers of two below the likeliest is dropped: a million of them weigh less than a rounding of f32.
const NEGLIGIBLE: f32 = -44.0;
const CHUNK: usize = 64;
const BUCKETS: usize = 4096;

pub(super) struct Multinomial {
    /// The tokens that are left are the first `len` of these three, in order.
    ids: Vec<u32>,
    /// Base-2 logarithms of their weights. The likeliest token's is 0.
    scores: Vec<f32>,
    weights: Vec<f32>,
    len: usize,
    ranked: Vec<(f32, f32)>,
    buckets: Vec<f64>,
}

impl Multinomial {
    pub fn new(vocab_size: usize) -> Self {
        let ids = vec![0; vocab_size];
        let scores = vec![0.0; vocab_size];
        let weights = vec![0.0; vocab_size];
        Self { ids, scores, weights, len: 0, ranked: Vec::with_capacity(vocab_size), buckets: vec![0.0; BUCKETS] }
    }

    pub fn draw(&mut self, logits: &[f32], arg_max: u32, filters: Filters) -> u32 {
        let Filters { scale: Some(scale), top_k, top_p, min_p, typical_p, uniform } = filters else { return arg_max };
        let max = logits[arg_max as usize];
        let mut least =
            top_k.map_or(f32::MIN, |k| self.kth_largest(logits, k)).max(max + NEGLIGIBLE / scale).max(f32::MIN);
        let score_of = |logit: f32| ((logit - max) * scale).max(NEGLIGIBLE);
        let whole = top_p.filter(|_| top_k.is_none()).map(|top_p| {
            // All tokens below this weigh less together than top-p drops, so they need only be added up.
            let whole: f64 =
                logits.chunks(CHUNK).map(|chunk| sum_chunk(chunk.iter().map(|&logit| exp2(score_of(logit))))).sum();
            let lightest = whole * f64::from(1.0 - top_p) / logits.len() as f64;
            least = least.max(max + libm::log2(lightest).min(0.0) as f32 / scale);
            whole
        });
        self.gather(logits, least, score_of);
        if let Some(top_p) = top_p {
            self.keep_weight(f64::from(top_p) * whole.unwrap_or_else(|| self.total()), |score| -score);
        }
        if let Some(min_p) = min_p {
            let least = libm::log2f(min_p);
            self.retain(|score| score >= least);
        }
        if let Some(typical_p) = typical_p {
            // A token's surprise is as far from the entropy as its score is from the mean score.
            let total = self.total();
            let mean = (self.sum(|score, weight| score * weight) / total) as f32;
            self.keep_weight(f64::from(typical_p) * total, |score| (score - mean).abs());
        }

        let mut rest = self.total() * uniform;
        let drawn = self.left().position(|(_, weight)| {
            rest -= f64::from(weight);
            rest < 0.0
        });
        self.ids[drawn.unwrap_or(self.len - 1)]
    }

    fn left(&self) -> impl Iterator<Item = (f32, f32)> {
        self.scores[..self.len].iter().copied().zip(self.weights.iter().copied())
    }

    fn total(&self) -> f64 {
        self.sum(|_, weight| weight)
    }

    /// The sum of what `term` makes of each score and weight.
    fn sum(&self, term: impl Fn(f32, f32) -> f32) -> f64 {
        let chunks = self.scores[..self.len].chunks(CHUNK).zip(self.weights.chunks(CHUNK));
        chunks
            .map(|(scores, weights)| sum_chunk(scores.iter().zip(weights).map(|(&score, &weight)| term(score, weight))))
            .sum()
    }

    fn kth_largest(&mut self, logits: &[f32], k: usize) -> f32 {
        let kth = |values: &mut [f32]| *values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        // At least k logits are as large as the k-th largest of the chunks' own largest.
        let peaks = &mut self.scores[..logits.len().div_ceil(CHUNK)];
        peaks.iter_mut().zip(logits.chunks(CHUNK)).for_each(|(peak, chunk)| *peak = largest(chunk));
        let bound = if k <= peaks.len() { kth(peaks) } else { f32::NEG_INFINITY };
        self.select(logits, bound);
        kth(&mut self.scores[..self.len])
    }

    /// Starts with the tokens whose logits are at least `least`, and those as their scores.
    fn select(&mut self, logits: &[f32], least: f32) {
        let mut len = 0;
        for (first, chunk) in (0..).step_by(CHUNK).zip(logits.chunks(CHUNK)) {
            if chunk.iter().fold(false, |any, &logit| any | (logit >= least)) {
                for (id, &logit) in (first..).zip(chunk) {
                    (self.ids[len], self.scores[len]) = (id, logit);
                    len += usize::from(logit >= least);
                }
            }
        }
        self.len = len;
    }

    fn gather(&mut self, logits: &[f32], least: f32, score_of: impl Fn(f32) -> f32) {
        self.select(logits, least);
        for (score, weight) in self.scores[..self.len].iter_mut().zip(&mut self.weights) {
            *score = score_of(*score);
            *weight = exp2(*score);
        }
    }

    fn retain(&mut self, keeps: impl Fn(f32) -> bool) {
        let ids = &mut self.ids[..self.len];
        let scores = &mut self.scores[..self.len];
        let weights = &mut self.weights[..self.len];
        let mut len = 0;
        for at in 0..scores.len() {
            let score = scores[at];
            (ids[len], scores[len], weights[len]) = (ids[at], score, weights[at]);
            len += usize::from(keeps(score));
        }
        self.len = len;
    }

    /// Keeps the tokens of lowest `rank`, up to the one that brings their weight to `missing`.
    /// A rank is from 0 to `-NEGLIGIBLE`. Only the bucket of ranks that has that token is sorted.
    fn keep_weight(&mut self, mut missing: f64, rank: impl Fn(f32) -> f32) {
        // Most of a large vocabulary lies far out, and adding up is much cheaper than filling buckets.
        let is_enough =
            |&bound: &f32| self.sum(|score, weight| if rank(score) <= bound { weight } else { 0.0 }) > 1.001 * missing;
        if let Some(bound) = [5.0, 7.5, 10.0].into_iter().filter(|_| self.len > 8 * BUCKETS).find(is_enough) {
            self.retain(|score| rank(score) <= bound);
        }
        let bucket = |score: f32| usize::from((rank(score) * (BUCKETS as f32 / -NEGLIGIBLE)) as u16).min(BUCKETS - 1);
        let left = self.scores[..self.len].iter().zip(&self.weights);
        self.buckets.fill(0.0);
        left.clone().for_each(|(&score, &weight)| self.buckets[bucket(score)] += f64::from(weight));
        let mut completes = |weight: f64| {
            let is_last = weight > 0.0 && weight >= missing;
            missing -= if is_last { 0.0 } else { weight };
            is_last.then_some(missing)
        };
        let Some((last, mut missing)) =
            self.buckets.iter().enumerate().find_map(|(at, &weight)| Some((at, completes(weight)?)))
        else {
            return;
        };

        self.ranked.clear();
        self.ranked
            .extend(left.filter(|&(&score, _)| bucket(score) == last).map(|(&score, &weight)| (rank(score), weight)));
        self.ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let crossing = self.ranked.iter().find(|&&(_, weight)| {
            missing -= f64::from(weight);
            missing <= 0.0
        });
        let highest = crossing.or(self.ranked.last()).map_or(f32::MAX, |&(rank, _)| rank);
        self.retain(|score| rank(score) <= highest);
    }
}

/// Of up to `CHUNK` terms, in an order that vectorises.
#[inline(always)]
fn sum_chunk(terms: impl Iterator<Item = f32>) -> f64 {
    let mut chunk = [0.0; CHUNK];
    let mut lanes = [0.0; 8];
    chunk.iter_mut().zip(terms).for_each(|(slot, term)| *slot = term);
    chunk
        .as_chunks::<8>()
        .0
        .iter()
        .for_each(|eight| lanes.iter_mut().zip(eight).for_each(|(lane, term)| *lane += term));
    lanes.iter().sum::<f32>().into()
}

/// For `NEGLIGIBLE..=0`. Unlike the standard library's, it vectorises.
fn exp2(x: f32) -> f32 {
    // Adding this rounds x to an integer, and leaves that integer's biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    let rounded = x + ROUNDER;
    let y = (x - (rounded - ROUNDER)) * LN_2;
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, factorial| sum * y + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits() << 23)
}

/// A number in [0, 1): the `index`th output of a SplitMix64 generator, which can be had without the ones before it.
pub(super) fn uniform(seed: u64, index: u64) -> f64 {
    let mix = |mut bits: u64| {
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    let bits = mix(mix(seed).wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
impl Multinomial {
    pub(super) fn kept(&self) -> impl Iterator<Item = (u32, f64)> {
        self.ids.iter().zip(self.left()).map(|(&id, (_, weight))| (id, f64::from(weight) / self.total()))
    }
}
