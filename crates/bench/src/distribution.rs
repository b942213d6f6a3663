//! Percentiles of any number of values, in bounded memory.

use std::collections::BTreeMap;

use serde::Serialize;

/// A bucket is the values that share their first ten bits of mantissa, and so lie within 0.1%.
const DROPPED_BITS: u32 = 42;
const Z_95: f64 = 1.959_964;
/// Student's, for 1 to 10 degrees of freedom.
const T_95: [f64; 10] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

/// Of values that are not negative. A bucket stands for its mean, so a small sample comes out exactly.
/// `hdrhistogram` does not interpolate between ranks: its p95 of 1, 1, 1 and 9 is 9, where NumPy and FMBench give 7.8.
#[derive(Clone, Default)]
pub(crate) struct Distribution {
    /// Each one's count and sum.
    buckets: BTreeMap<u32, (u64, f64)>,
    pub count: u64,
    pub sum: f64,
    squares: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Statistics {
    pub count: u64,
    pub mean: Option<f64>,
    pub min: Option<f64>,
    pub p25: Option<f64>,
    pub p50: Option<f64>,
    pub p75: Option<f64>,
    pub p90: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
    pub max: Option<f64>,
    /// A bound is `None` where the sample is too small to have one.
    pub ci95: BTreeMap<&'static str, [Option<f64>; 2]>,
}

impl Distribution {
    pub fn add(&mut self, value: f64) {
        let value = value.max(0.0);
        let bucket = self.buckets.entry((value.to_bits() >> DROPPED_BITS) as u32).or_default();
        *bucket = (bucket.0 + 1, bucket.1 + value);
        (self.count, self.sum, self.squares) = (self.count + 1, self.sum + value, self.squares + value * value);
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }

    /// The smallest has rank 0.
    fn ranked(&self, rank: f64) -> Option<f64> {
        let mut seen = 0;
        let reached = self.buckets.values().find(|(count, _)| {
            seen += count;
            seen as f64 > rank
        });
        reached.filter(|_| rank >= 0.0).map(|(count, sum)| sum / *count as f64)
    }

    /// Between its two neighbours, as NumPy has it.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let rank = share * self.count.checked_sub(1)? as f64;
        let (below, above) = (self.ranked(rank.floor())?, self.ranked(rank.ceil())?);
        Some(below + (above - below) * rank.fract())
    }

    /// From the order statistics, which assumes nothing of the shape.
    fn quantile_interval(&self, share: f64) -> [Option<f64>; 2] {
        let below = self.count as f64 * share;
        let spread = Z_95 * (below * (1.0 - share)).sqrt();
        [(below - spread + 0.5).floor(), (below + spread + 0.5).ceil()].map(|place| self.ranked(place - 1.0))
    }

    fn mean_interval(&self) -> [Option<f64>; 2] {
        let Some((mean, freedom)) = self.mean().zip(self.count.checked_sub(1).filter(|&freedom| freedom > 0)) else {
            return [None; 2];
        };
        let (variance, inverse) = ((self.squares - self.sum * mean).max(0.0) / freedom as f64, 1.0 / freedom as f64);
        let t = T_95.get(freedom as usize - 1).copied().unwrap_or(Z_95 + 2.372 * inverse + 3.1 * inverse * inverse);
        [-t, t].map(|t| Some((mean + t * (variance / self.count as f64).sqrt()).max(0.0)))
    }

    pub fn statistics(&self) -> Statistics {
        let [min, p25, p50, p75, p90, p95, p99, max] =
            [0.0, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1.0].map(|it| self.quantile(it));
        let intervals = [("p50", 0.5), ("p90", 0.9), ("p95", 0.95), ("p99", 0.99)]
            .map(|(name, it)| (name, self.quantile_interval(it)));
        let ci95 = intervals.into_iter().chain([("mean", self.mean_interval())]).collect();
        Statistics { count: self.count, mean: self.mean(), min, p25, p50, p75, p90, p95, p99, max, ci95 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(values: impl IntoIterator<Item = f64>) -> Distribution {
        let mut distribution = Distribution::default();
        values.into_iter().for_each(|value| distribution.add(value));
        distribution
    }

    #[test]
    fn small_samples_have_their_textbook_figures() {
        assert!((of([1.0, 1.0, 1.0, 9.0]).quantile(0.95).unwrap() - 7.8).abs() < 1e-12);
        let hundred = of((1..=100).map(f64::from)).statistics();
        assert_eq!((hundred.p50, hundred.ci95["p50"]), (Some(50.5), [Some(40.0), Some(61.0)]));
        assert_eq!(hundred.ci95["p99"][1], None);
        assert!((hundred.ci95["mean"][1].unwrap() - 56.2565).abs() < 1e-3);
        assert_eq!((of([]).statistics().p50, of([3.0]).statistics().ci95["mean"]), (None, [None; 2]));
    }

    #[test]
    fn a_large_sample_is_within_a_thousandth_in_few_buckets() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut values = Vec::from_iter((0..200_000).map(|_| (rng.f64() * 5.0).exp()));
        let distribution = of(values.clone());
        values.sort_by(f64::total_cmp);
        for share in [0.01, 0.5, 0.99] {
            assert!((distribution.quantile(share).unwrap() / values[(share * 2e5) as usize] - 1.0).abs() < 1e-3);
        }
        assert!(distribution.buckets.len() < 8000);
    }

    #[test]
    fn an_interval_holds_the_true_percentile_nineteen_times_in_twenty() {
        let (mut rng, truth) = (fastrand::Rng::with_seed(1), 10f64.ln());
        let holds = |_: &i32| {
            let [low, high] = of((0..200).map(|_| -(1.0 - rng.f64()).ln())).quantile_interval(0.9);
            (low.unwrap()..high.unwrap()).contains(&truth)
        };
        assert!((935..985).contains(&(0..1000).filter(holds).count()));
    }
}
