//! What a run cost, and what serving some traffic at its throughput would.

use serde::Serialize;

use super::{ratio, seconds};
use crate::Price;
use crate::folder::Run;
use crate::tally::Tally;

/// In US dollars.
#[derive(Clone, Serialize)]
pub(crate) struct Cost {
    pub price: Option<Price>,
    pub run: Option<f64>,
    pub per_10k_transactions: Option<f64>,
    /// Of prompts and answers together.
    pub per_million_tokens: Option<f64>,
    pub per_million_output_tokens: Option<f64>,
    pub instances_for_traffic: Option<u64>,
    pub hourly_for_traffic: Option<f64>,
}

impl Cost {
    pub(super) fn new(run: &Run, tally: &Tally, [prompt, output]: [Option<f64>; 2], traffic: Option<f64>) -> Self {
        let (price, instances, successes) =
            (&run.subject.price, run.subject.instances as f64, tally.successes() as f64);
        let cost = match price {
            Some(Price::Hourly { hourly, .. }) => Some(hourly / 3600.0 * seconds(run, tally) * instances),
            Some(Price::Tokens { per_million_prompt_tokens: reading, per_million_output_tokens: writing, .. }) => {
                prompt.zip(output).map(|(prompt, output)| (prompt * reading + output * writing) / 1e6)
            }
            None => None,
        };
        let per = |count: Option<f64>, times: f64| ratio(cost, count).map(|each| each * times);
        // A rounding error must not ask for one more instance.
        let fleet = ratio(traffic, ratio(successes / instances, seconds(run, tally)))
            .map(|needed| (needed - 1e-9).ceil().max(1.0));
        let (fleet, hourly_for_traffic) = match price {
            Some(Price::Tokens { .. }) => (None, traffic.and_then(|traffic| per(Some(successes), traffic * 3600.0))),
            Some(Price::Hourly { hourly, .. }) => (fleet, fleet.map(|fleet| fleet * hourly)),
            None => (fleet, None),
        };
        Self {
            price: price.clone(),
            run: cost,
            per_10k_transactions: per(Some(successes), 1e4),
            per_million_tokens: per(prompt.zip(output).map(|(prompt, output)| prompt + output), 1e6),
            per_million_output_tokens: per(output, 1e6),
            instances_for_traffic: fleet.map(|fleet| fleet as u64),
            hourly_for_traffic,
        }
    }
}
