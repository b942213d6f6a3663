//! Pools a run's records. Its size does not grow with their number.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::Budgets;
use crate::counter::CountedBy;
use crate::distribution::Distribution;
use crate::folder::Record;
use crate::plan::MAX_OPEN;

const MAX_SLICES: usize = 64;
const MAX_ERROR_KINDS: usize = 32;
const SAMPLE_CHARS: usize = 400;

/// A failed request is counted, and is in no time and no total of tokens.
#[derive(Default)]
pub(crate) struct Tally {
    pub requests: u64,
    /// Each kind's count, and its first message.
    pub errors: BTreeMap<String, (u64, String)>,
    /// The successes that kept every time limit.
    pub good: u64,
    /// Requests with a dataset's prompt that the target had been sent before.
    pub repeats: Option<u64>,
    /// Until the last reply, the last success, and the last send.
    pub seconds: f64,
    pub last_success_s: f64,
    pub last_start_s: f64,
    /// From the lowest request's number to past the highest, and those between them that have not ended.
    numbers: Option<Range<i64>>,
    holes: BTreeSet<i64>,
    pub latency: Distribution,
    pub ttft: Distribution,
    pub tpot: Distribution,
    pub gaps: Distribution,
    pub lag: Distribution,
    pub prompt_tokens: Distribution,
    pub output_tokens: Distribution,
    pub cached_tokens: f64,
    pub guessed_tokens: f64,
    pub prompt_counted_by: BTreeSet<CountedBy>,
    pub output_counted_by: BTreeSet<CountedBy>,
    /// By the prompt's length in half octaves.
    pub by_length: BTreeMap<u32, Group>,
    /// By the time at which they ended.
    pub slices: Vec<Group>,
    /// A slice lasts this power of two of a hundredth of a second.
    doublings: i32,
    pub sample: String,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Group {
    pub successes: u64,
    pub errors: u64,
    /// Sums, over the successes.
    pub latency_ms: f64,
    pub prompt_tokens: f64,
}

impl Group {
    pub fn plus(self, other: &Self) -> Self {
        Self {
            successes: self.successes + other.successes,
            errors: self.errors + other.errors,
            latency_ms: self.latency_ms + other.latency_ms,
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
        }
    }
}

/// Whether a request that succeeded counts towards goodput.
fn is_good(record: &Record, budgets: &Budgets) -> bool {
    let keeps =
        |limit: Option<f64>, value: Option<f64>| limit.is_none_or(|limit| value.is_some_and(|value| value <= limit));
    // An unstreamed reply's first token comes with its last.
    keeps(budgets.ttft_ms, record.ttft_ms.or(Some(record.latency_ms)))
        && keeps(budgets.latency_ms, Some(record.latency_ms))
        && (record.output_tokens == Some(1) || keeps(budgets.tpot_ms, record.tpot_ms))
}

impl Tally {
    pub fn successes(&self) -> u64 {
        self.latency.count
    }

    pub fn slice_seconds(&self) -> f64 {
        0.01 * 2f64.powi(self.doublings)
    }

    /// The numbers of the requests that are still to be sent, those that a kill has cut off first.
    pub fn unsent(&self, first: i64) -> impl Iterator<Item = i64> + Send + use<> {
        let Range { start, end } = self.numbers.clone().unwrap_or(first..first);
        (first..start).chain(self.holes.clone()).chain(end..)
    }

    /// The numbers of the requests that have ended.
    pub fn ended(&self) -> impl Iterator<Item = i64> {
        let numbers = self.numbers.clone().unwrap_or(0..0);
        numbers.filter(|number| !self.holes.contains(number)).take(self.requests as usize)
    }

    fn add_number(&mut self, number: i64) {
        let seen = self.numbers.get_or_insert(number..number);
        let skipped = (seen.end..number).chain(number.saturating_add(1)..seen.start);
        self.holes.extend(skipped.take((MAX_OPEN as usize).saturating_sub(self.holes.len())));
        self.holes.remove(&number);
        *seen = seen.start.min(number)..seen.end.max(number.saturating_add(1));
    }

    fn add_to_slice(&mut self, ended_s: f64, group: &Group) {
        while ended_s >= self.slice_seconds() * MAX_SLICES as f64 {
            self.slices = self.slices.chunks(2).map(|pair| pair.iter().fold(Group::default(), Group::plus)).collect();
            self.doublings += 1;
        }
        let index = (ended_s / self.slice_seconds()) as usize;
        self.slices.resize(self.slices.len().max(index + 1), Group::default());
        self.slices[index] = self.slices[index].plus(group);
    }

    pub fn add(&mut self, record: &Record, budgets: &Budgets) {
        let ended_s = (record.start_s + record.latency_ms / 1e3).min(1e9);
        (self.requests, self.seconds) = (self.requests + 1, self.seconds.max(ended_s));
        self.add_number(record.number);
        self.last_start_s = self.last_start_s.max(record.start_s);
        self.lag.add(record.lag_ms);
        if let Some(is_repeat) = record.is_repeat {
            *self.repeats.get_or_insert(0) += u64::from(is_repeat);
        }
        if let Some(kind) = &record.error {
            let kind =
                if self.errors.len() < MAX_ERROR_KINDS || self.errors.contains_key(kind) { kind } else { "other" };
            self.errors.entry(kind.to_owned()).or_insert_with(|| (0, record.message.clone().unwrap_or_default())).0 +=
                1;
            return self.add_to_slice(ended_s, &Group { errors: 1, ..Group::default() });
        }
        let [prompt_tokens, output_tokens] =
            [record.prompt_tokens, record.output_tokens].map(|count| count.map(|it| it as f64));
        let measures = [
            (&mut self.latency, Some(record.latency_ms)),
            (&mut self.ttft, record.ttft_ms),
            (&mut self.tpot, record.tpot_ms),
            (&mut self.prompt_tokens, prompt_tokens),
            (&mut self.output_tokens, output_tokens),
        ];
        measures.into_iter().filter_map(|(all, value)| Some((all, value?))).for_each(|(all, value)| all.add(value));
        record.gaps_us.iter().for_each(|&gap| self.gaps.add(f64::from(gap) / 1e3));
        self.good += u64::from(is_good(record, budgets));
        self.cached_tokens += record.cached_tokens as f64;
        self.guessed_tokens += record.guessed_tokens as f64;
        self.last_success_s = self.last_success_s.max(ended_s);
        self.prompt_counted_by.extend(record.prompt_counted_by);
        self.output_counted_by.extend(record.output_counted_by);

        let group = Group {
            successes: 1,
            errors: 0,
            latency_ms: record.latency_ms,
            prompt_tokens: prompt_tokens.unwrap_or(0.0),
        };
        self.add_to_slice(ended_s, &group);
        if let Some(tokens) = prompt_tokens {
            let alike = self.by_length.entry((2.0 * tokens.log2()).round() as u32).or_default();
            *alike = alike.plus(&group);
        }
        if self.sample.is_empty() {
            self.sample = record.text.trim().chars().take(SAMPLE_CHARS).collect();
        }
    }
}
