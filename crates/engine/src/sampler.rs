//! Chooses a token from logits: temperature, top-k, then top-p, as transformers orders them.

use tailrace_core::Sampling;
use tailrace_model::Logits;

pub(crate) struct Sampler {
    /// Token ids with their logits, and later their weights.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(vocab_size: usize) -> Self {
        Self { candidates: Vec::with_capacity(vocab_size) }
    }

    /// The draw depends on the seed and `position` alone, so it survives pre-emption and any batch.
    pub fn sample(&mut self, logits: Logits<'_>, sampling: &Sampling, position: usize) -> u32 {
        if sampling.temperature == 0.0 {
            return logits.arg_max;
        }
        self.candidates.clear();
        self.candidates.extend((0..).zip(logits.values.iter().copied()));
        if (1..self.candidates.len()).contains(&sampling.top_k) {
            let (_, &mut (_, least), _) = self.candidates.select_nth_unstable_by(sampling.top_k - 1, likelier_first);
            // Refilled in order of id, which also keeps ties with the last.
            self.candidates.clear();
            self.candidates.extend((0..).zip(logits.values.iter().copied()).filter(|&(_, logit)| logit >= least));
        }
        let max = logits.values[logits.arg_max as usize];
        let mut total = 0.0;
        for (_, value) in &mut self.candidates {
            *value = ((*value - max) / sampling.temperature).exp();
            total += f64::from(*value);
        }
        if sampling.top_p < 1.0 {
            total = self.keep_nucleus(total, f64::from(sampling.top_p));
        }
        let mut left = total * uniform(sampling.seed.unwrap_or_default(), position as u64);
        let drawn = self.candidates.iter().find(|&&(_, weight)| {
            left -= f64::from(weight);
            left < 0.0
        });
        drawn.map_or(logits.arg_max, |&(id, _)| id)
    }

    /// Keeps the likeliest tokens, up to the one that brings their share to `top_p`. Returns their weight.
    fn keep_nucleus(&mut self, total: f64, top_p: f64) -> f64 {
        // Tokens below this cannot add up to the share that is cut, so they need no sorting.
        let negligible = (1.0 - top_p) * total / self.candidates.len() as f64;
        self.candidates.retain(|&(_, weight)| f64::from(weight) >= negligible);
        self.candidates.sort_unstable_by(likelier_first);
        let mut kept = 0.0;
        self.candidates.retain(|&(_, weight)| {
            let is_needed = kept < top_p * total;
            kept += if is_needed { f64::from(weight) } else { 0.0 };
            is_needed
        });
        kept
    }
}

fn likelier_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// A number in [0, 1): the `index`th output of a SplitMix64 generator, which can be had without the ones before it.
fn uniform(seed: u64, index: u64) -> f64 {
    let mix = |mut bits: u64| {
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    let bits = mix(mix(seed).wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// The ids of the `count` largest logits, largest first.
pub(crate) fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::new();
    let mut threshold = if count == 0 { return best } else { f32::NEG_INFINITY };
    for (id, &logit) in (0..).zip(logits) {
        if logit > threshold {
            best.truncate(count - 1);
            best.insert(best.partition_point(|&other| logits[other as usize] >= logit), id);
            if best.len() == count {
                threshold = logits[best[count - 1] as usize];
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.35, 0.1];

    #[track_caller]
    fn check(temperature: f32, top_k: usize, top_p: f32, weights: [f32; 5]) {
        const DRAWS: usize = 20_000;
        let logits = Logits { values: &PROBABILITIES.map(f32::ln), arg_max: 1, log_sum_exp: 0.0 };
        let (mut sampler, mut sampling, mut counts) = (Sampler::new(5), Sampling::default(), [0; 5]);
        (sampling.temperature, sampling.top_k, sampling.top_p) = (temperature, top_k, top_p);
        for draw in 0..DRAWS {
            sampling.seed = Some(draw as u64 / 100);
            counts[sampler.sample(logits, &sampling, draw % 100) as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = weight / weights.iter().sum::<f32>();
            let four_sigma = 4.0 * (share * (1.0 - share) / DRAWS as f32).sqrt();
            assert!((count as f32 / DRAWS as f32 - share).abs() <= four_sigma, "{counts:?} for {weights:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        check(1.0, 0, 1.0, PROBABILITIES);
        check(0.5, 0, 1.0, PROBABILITIES.map(|p| p * p));
        check(0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
        check(1e-42, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
        check(1.0, 2, 1.0, [0.0, 0.4, 0.0, 0.35, 0.0]);
        check(1.0, 9, 1.0, PROBABILITIES);
        // A tie with the k-th stays, and so does the token that crosses top-p.
        check(1.0, 3, 1.0, [0.1, 0.4, 0.0, 0.35, 0.1]);
        check(1.0, 0, 0.5, [0.0, 0.4, 0.0, 0.35, 0.0]);
        check(1.0, 0, 1e-9, [0.0, 1.0, 0.0, 0.0, 0.0]);
        // Top-p sees what top-k left: 0.4 is over half of 0.75.
        check(1.0, 2, 0.5, [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn lists_the_likeliest_in_order() {
        assert_eq!(likeliest(&PROBABILITIES, 3), [1, 3, 0]);
        assert_eq!(likeliest(&PROBABILITIES, 9), [1, 3, 0, 4, 2]);
        assert!(likeliest(&PROBABILITIES, 0).is_empty());
    }
}
