use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Buckets are this far apart, so a percentile is within 1%.
const BUCKET_RATIO: f64 = 1.02;

/// Of values that are not negative. These fields are the stored format of metrics, so no library's histogram can stand in.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    count: u64,
    sum: f64,
    min: f64,
    max: f64,
    /// Counts, by the power of the ratio. Zero has the lowest key.
    buckets: BTreeMap<i16, u64>,
}

impl Summary {
    pub fn add(&mut self, value: f64) {
        let bucket = value.log(BUCKET_RATIO).round() as i16;
        self.merge(&Self { count: 1, sum: value, min: value, max: value, buckets: [(bucket, 1)].into() });
    }

    pub fn merge(&mut self, other: &Self) {
        self.min = if self.count == 0 { other.min } else { self.min.min(other.min) };
        (self.count, self.sum, self.max) = (self.count + other.count, self.sum + other.sum, self.max.max(other.max));
        other.buckets.iter().for_each(|(bucket, count)| *self.buckets.entry(*bucket).or_default() += count);
    }

    /// `None` if there is no such statistic.
    pub fn statistic(&self, name: &str) -> Option<f64> {
        Some(match name {
            "SampleCount" => self.count as f64,
            "Sum" => self.sum,
            "Average" => self.sum / self.count as f64,
            "Minimum" => self.min,
            "Maximum" => self.max,
            _ => self.percentile(name.strip_prefix('p')?.parse().ok().filter(|it| (0.0..=100.0).contains(it))?),
        })
    }

    fn percentile(&self, percent: f64) -> f64 {
        let (rank, mut seen) = (percent / 100.0 * self.count as f64, 0);
        let reached = self.buckets.iter().find(|(_, count)| {
            seen += **count;
            seen as f64 >= rank
        });
        reached.map_or(self.max, |(&bucket, _)| BUCKET_RATIO.powi(bucket.into()).max(self.min).min(self.max))
    }
}

#[test]
fn statistics_of_the_first_thousand_numbers() {
    let (mut even, mut odd) = (Summary::default(), Summary::default());
    (0..1000).for_each(|value| if value % 2 == 0 { &mut even } else { &mut odd }.add(value.into()));
    odd.merge(&even);
    let exact = ["SampleCount", "Sum", "Average", "Minimum", "Maximum"].map(|name| odd.statistic(name).unwrap());
    assert_eq!(exact, [1000.0, 499_500.0, 499.5, 0.0, 999.0]);
    for (name, expected) in [("p50", 499.0), ("p99", 989.0), ("p99.9", 998.0)] {
        assert!((odd.statistic(name).unwrap() / expected - 1.0).abs() < 0.011, "{name}");
    }
    assert_eq!(["p101", "Median"].map(|name| odd.statistic(name)), [None, None]);
}
