//! One run's entry in `summary.json`. What is unknown is `None`, never zero.

mod cost;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use self::cost::Cost;
use self::warnings::warnings;
use crate::Budgets;
use crate::counter::CountedBy;
use crate::distribution::{Distribution, Statistics};
use crate::folder::Run;
use crate::report::numbers::{dollars, percent, time};
use crate::tally::Tally;

#[derive(Clone, Serialize)]
pub(crate) struct Figures {
    pub name: String,
    pub target: String,
    pub workload: String,
    pub concurrency: Option<u32>,
    pub rate: Option<f64>,
    pub instance_type: Option<String>,
    pub instances: u64,
    pub is_finished: bool,
    /// With those that failed.
    pub requests: u64,
    pub errors: u64,
    pub error_rate: Option<f64>,
    pub errors_by_kind: BTreeMap<String, u64>,
    /// Requests with a dataset's prompt that the target had been sent before, in this run or an earlier one.
    pub repeats: Option<u64>,
    pub seconds: f64,
    pub requests_per_second: Option<f64>,
    pub transactions_per_minute: Option<f64>,
    pub goodput_per_second: Option<f64>,
    pub prompt_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub latency_ms: Statistics,
    pub ttft_ms: Statistics,
    pub tpot_ms: Statistics,
    /// The gaps between the chunks that held tokens.
    pub itl_ms: Statistics,
    /// How late requests were sent.
    pub lag_ms: Statistics,
    pub prompt_tokens: Tokens,
    pub output_tokens: Tokens,
    pub cost: Cost,
    pub endpoint_metrics: Option<BTreeMap<String, f64>>,
    pub is_within_budgets: bool,
    pub misses: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Tokens {
    pub total: Option<u64>,
    pub mean: Option<f64>,
    /// `endpoint`, `tokenizer`, `estimate`, or several of them.
    pub counted_by: Option<String>,
}

fn ratio(numerator: impl Into<Option<f64>>, denominator: impl Into<Option<f64>>) -> Option<f64> {
    Some(numerator.into()? / denominator.into().filter(|&it| it > 0.0)?)
}

/// A request that hangs until its time-out is no part of it.
fn seconds(run: &Run, tally: &Tally) -> f64 {
    if tally.successes() == 0 { tally.seconds } else { tally.last_success_s.max(run.planned_seconds.unwrap_or(0.0)) }
}

/// Whether an open loop ended with a backlog, under which every limit would be missed in a longer run.
fn falls_behind(run: &Run, tally: &Tally) -> bool {
    let backlog_s = tally.last_success_s - tally.last_start_s;
    let is_long = |early_ms: f64| backlog_s > 3.0 * early_ms / 1e3 && backlog_s > 0.2 * tally.last_start_s;
    run.load.rate().is_some() && tally.latency.quantile(0.25).is_some_and(is_long)
}

impl Tokens {
    fn new(counts: &Distribution, counted_by: &BTreeSet<CountedBy>, successes: u64) -> Self {
        let counted_by = Vec::from_iter(counted_by.iter().map(|it| format!("{it:?}").to_lowercase())).join(" and ");
        let is_whole = successes > 0 && counts.count == successes;
        Self {
            total: is_whole.then_some(counts.sum as u64),
            mean: counts.mean(),
            counted_by: Some(counted_by).filter(|it| !it.is_empty()),
        }
    }

    fn sum(&self) -> Option<f64> {
        self.total.map(|total| total as f64)
    }
}

impl Figures {
    pub fn new(run: &Run, tally: &Tally, budgets: &Budgets, traffic: Option<f64>) -> Self {
        let (successes, each_second) = (tally.successes(), |count: Option<f64>| ratio(count, seconds(run, tally)));
        let prompt_tokens = Tokens::new(&tally.prompt_tokens, &tally.prompt_counted_by, successes);
        let output_tokens = Tokens::new(&tally.output_tokens, &tally.output_counted_by, successes);
        let mut figures = Self {
            name: run.subject.name.clone(),
            target: run.subject.target.clone(),
            workload: run.workload.clone(),
            concurrency: run.load.clients(),
            rate: run.load.rate(),
            instance_type: run.subject.instance_type.clone(),
            instances: run.subject.instances,
            is_finished: run.is_finished,
            requests: tally.requests,
            errors: tally.requests - successes,
            error_rate: ratio((tally.requests - successes) as f64, tally.requests as f64),
            errors_by_kind: tally.errors.iter().map(|(kind, (count, _))| (kind.clone(), *count)).collect(),
            repeats: tally.repeats,
            seconds: seconds(run, tally),
            requests_per_second: each_second(Some(successes as f64)),
            transactions_per_minute: each_second(Some(60.0 * successes as f64)),
            goodput_per_second: each_second(budgets.limits_time().then_some(tally.good as f64)),
            prompt_tokens_per_second: each_second(prompt_tokens.sum()),
            output_tokens_per_second: each_second(output_tokens.sum()),
            latency_ms: tally.latency.statistics(),
            ttft_ms: tally.ttft.statistics(),
            tpot_ms: tally.tpot.statistics(),
            itl_ms: tally.gaps.statistics(),
            lag_ms: tally.lag.statistics(),
            cost: Cost::new(run, tally, [prompt_tokens.sum(), output_tokens.sum()], traffic),
            prompt_tokens,
            output_tokens,
            endpoint_metrics: run.endpoint_metrics.clone(),
            is_within_budgets: false,
            misses: Vec::new(),
            warnings: warnings(run, tally),
        };
        figures.misses = figures.missed_limits(budgets);
        figures
            .misses
            .extend((budgets.limits_time() && falls_behind(run, tally)).then(|| "the queue kept growing".to_owned()));
        figures.is_within_budgets = figures.misses.is_empty();
        figures
    }

    /// How many times its limit the worst figure is.
    pub fn excess(&self, budgets: &Budgets) -> f64 {
        let limits = [
            (budgets.latency_ms, self.latency_ms.p95),
            (budgets.ttft_ms, self.ttft_ms.p95),
            (budgets.tpot_ms, self.tpot_ms.p95),
            (budgets.cost_per_10k, self.cost.per_10k_transactions),
        ];
        limits
            .into_iter()
            .filter_map(|(limit, value)| Some(value? / limit?))
            .fold(self.error_rate.unwrap_or(0.0), f64::max)
    }

    /// What the run misses, in words. What was not measured is not kept.
    fn missed_limits(&self, budgets: &Budgets) -> Vec<String> {
        if self.requests == self.errors {
            return vec!["no request succeeded".to_owned()];
        }
        let miss = |what: &str, limit: Option<f64>, value: Option<f64>, show: fn(f64) -> String| match (limit?, value) {
            (_, None) => Some(format!("{what} is unknown")),
            (limit, Some(value)) => (value > limit).then(|| format!("{what} is {}, over {}", show(value), show(limit))),
        };
        let tpot_limit = budgets.tpot_ms.filter(|_| self.output_tokens.mean != Some(1.0));
        let misses = [
            miss("the error rate", Some(budgets.error_rate), self.error_rate, percent),
            miss("p95 latency", budgets.latency_ms, self.latency_ms.p95, time),
            miss("p95 time to first token", budgets.ttft_ms, self.ttft_ms.p95.or(self.latency_ms.p95), time),
            miss("p95 time per token", tpot_limit, self.tpot_ms.p95, time),
            miss("the cost of 10,000", budgets.cost_per_10k, self.cost.per_10k_transactions, dollars),
        ];
        misses.into_iter().flatten().collect()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::folder::Record;

    pub fn run(name: &str, clients: u32, instances: u64, price: Value) -> Run {
        let subject = json!({"name": name, "target": name, "is_streamed": true, "instances": instances, "price": price, "parameters": {}});
        let run = json!({"subject": subject, "workload": "w", "is_of_interest": true, "load": {"concurrency": clients},
            "shares_a_prefix": false, "is_finished": true, "window": [0, 0], "busy_share": 0, "notes": []});
        serde_json::from_value(run).unwrap()
    }

    /// Each request is its start and its latency in seconds, and has 500 and 100 tokens. One that starts before 0 fails.
    pub fn tally(requests: impl IntoIterator<Item = (f64, f64)>, budgets: &Budgets) -> Tally {
        let mut tally = Tally::default();
        for (start_s, seconds) in requests {
            let (prompt_tokens, output_tokens, error) =
                (Some(500), Some(100), (start_s < 0.0).then(|| "broken".to_owned()));
            tally.add(
                &Record {
                    start_s,
                    latency_ms: seconds * 1e3,
                    prompt_tokens,
                    output_tokens,
                    error,
                    ..Record::default()
                },
                budgets,
            );
        }
        tally
    }

    fn cents(dollars: Option<f64>) -> Option<i64> {
        dollars.map(|dollars| (dollars * 100.0).round() as i64)
    }

    #[test]
    fn requests_are_pooled_and_failures_count_only_as_failures() {
        let budgets = "latency=2s".parse().unwrap();
        let tally = tally([(0.0, 1.0), (0.0, 1.0), (1.0, 1.0), (1.0, 9.0), (-1.0, 120.0)], &budgets);
        let figures = Figures::new(&run("a", 2, 1, Value::Null), &tally, &budgets, None);
        assert_eq!((figures.requests, figures.errors, figures.latency_ms.count), (5, 1, 4));
        assert_eq!(
            (figures.transactions_per_minute, figures.latency_ms.p95.map(f64::round)),
            (Some(24.0), Some(7800.0))
        );
        assert_eq!((figures.output_tokens_per_second, figures.goodput_per_second), (Some(40.0), Some(0.3)));
        assert_eq!(figures.misses, ["the error rate is 20%, over 0%", "p95 latency is 7.80 s, over 2.00 s"]);
        assert_eq!((figures.cost.run, figures.cost.per_10k_transactions), (None, None));
    }

    #[test]
    fn costs_match_worked_examples() {
        // 1,200 requests in ten minutes.
        let tally = tally((0..1200).map(|index| (f64::from(index) / 2.0, 0.5)), &Budgets::default());
        let cost = |instances, price| {
            let it = Figures::new(&run("a", 1, instances, price), &tally, &Budgets::default(), Some(25.0)).cost;
            let dollars = [
                it.run,
                it.per_10k_transactions,
                it.per_million_tokens,
                it.per_million_output_tokens,
                it.hourly_for_traffic,
            ];
            (dollars.map(|dollars| cents(dollars).unwrap()), it.instances_for_traffic)
        };
        // Two at $7.09 for a sixth of an hour is $2.3633. Each serves one request a second.
        assert_eq!(cost(2, json!({"hourly": 7.09, "source": ""})), ([236, 1969, 328, 1969, 17_725], Some(25)));
        // 600,000 tokens at $3 a million, and 120,000 at $15.
        let by_token = json!({"per_million_prompt_tokens": 3, "per_million_output_tokens": 15, "source": ""});
        assert_eq!(cost(1, by_token), ([360, 3000, 500, 3000, 27_000], None));
    }
}
