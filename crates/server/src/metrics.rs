//! Counts what the answers of a model come to, and writes that for Prometheus.

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tailrace_core::{Error, ErrorKind, Event, EventStream, Stats};

use crate::Served;

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// In seconds.
const BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 300.0];

#[derive(Clone, Copy)]
enum Outcome {
    Completed,
    Refused,
    Failed,
    Cancelled,
}

const OUTCOMES: [&str; 4] = ["completed", "refused", "failed", "cancelled"];

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Counts>);

#[derive(Clone, Default)]
struct Counts {
    requests: [usize; OUTCOMES.len()],
    prompt_tokens: usize,
    cached_tokens: usize,
    generated_tokens: usize,
    guessed_tokens: usize,
    to_first_token: Histogram,
    between_tokens: Histogram,
}

#[derive(Clone, Default)]
struct Histogram {
    /// The last is for what is over every bound.
    counts: [usize; BUCKETS.len() + 1],
    seconds: f64,
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        self.counts[BUCKETS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.seconds += time.as_secs_f64();
    }
}

impl Metrics {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_unadmitted(&self, error: &Error) {
        let is_refusal = matches!(
            error.kind(),
            ErrorKind::Malformed | ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Overloaded
        );
        self.counts().requests[if is_refusal { Outcome::Refused } else { Outcome::Failed } as usize] += 1;
    }

    /// Passes on the `events` of a request that came at `arrived`.
    pub fn watch(self: &Arc<Self>, events: EventStream, arrived: Instant) -> EventStream {
        let mut watch = Watch { metrics: Arc::clone(self), last: arrived, has_begun: false, is_counted: false };
        events.inspect(move |event| watch.see(event)).boxed()
    }
}

struct Watch {
    metrics: Arc<Metrics>,
    last: Instant,
    has_begun: bool,
    is_counted: bool,
}

impl Watch {
    fn see(&mut self, event: &Result<Event, Error>) {
        let counts = &mut *self.metrics.counts();
        let outcome = match event {
            Ok(Event::Start(_)) => return,
            Ok(Event::Piece(_)) => {
                let (now, has_begun) = (Instant::now(), std::mem::replace(&mut self.has_begun, true));
                let histogram = if has_begun { &mut counts.between_tokens } else { &mut counts.to_first_token };
                return histogram.add(now - std::mem::replace(&mut self.last, now));
            }
            Ok(Event::End(end)) => {
                // A remote endpoint may state any number.
                let add = |sum: &mut usize, count: usize| *sum = sum.saturating_add(count);
                add(&mut counts.prompt_tokens, end.usage.prompt_tokens.unwrap_or(0));
                add(&mut counts.cached_tokens, end.usage.cached_tokens);
                add(&mut counts.generated_tokens, end.usage.completion_tokens.unwrap_or(0));
                add(&mut counts.guessed_tokens, end.usage.guessed_tokens);
                Outcome::Completed
            }
            Err(_) => Outcome::Failed,
        };
        counts.requests[outcome as usize] += 1;
        self.is_counted = true;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.metrics.counts().requests[Outcome::Cancelled as usize] += usize::from(!self.is_counted);
    }
}

type Reading = fn(&Stats, &Counts) -> usize;

#[rustfmt::skip]
const NUMBERS: [(&str, &str, Reading); 8] = [
    ("requests_waiting", "Requests in the queue", |stats, _| stats.waiting),
    ("requests_running", "Requests in the batch", |stats, _| stats.running),
    ("kv_blocks_used", "KV blocks that running requests hold", |stats, _| stats.kv_blocks_used),
    ("kv_blocks", "KV blocks in all", |stats, _| stats.kv_blocks_total),
    ("prompt_tokens_total", "Prompt tokens of completed requests", |_, counts| counts.prompt_tokens),
    ("cached_tokens_total", "Prompt tokens that the prefix cache supplied", |_, counts| counts.cached_tokens),
    ("generated_tokens_total", "Tokens of completed answers", |_, counts| counts.generated_tokens),
    ("guessed_tokens_total", "Generated tokens that speculation guessed", |_, counts| counts.guessed_tokens),
];

pub(crate) fn write(models: &[Served]) -> String {
    let label =
        |name: &str| format!("model=\"{}\"", name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    let read = |served: &Served| {
        (label(served.name()), served.model.health().unwrap_or_default(), served.metrics.counts().clone())
    };
    let (models, mut out) = (Vec::from_iter(models.iter().map(read)), String::new());
    let head =
        |name: &str, kind: &str, help: &str| format!("# HELP tailrace_{name} {help}\n# TYPE tailrace_{name} {kind}\n");

    out += &head("requests_total", "counter", "Requests, by how they ended");
    for (model, _, counts) in &models {
        for (outcome, count) in OUTCOMES.iter().zip(counts.requests) {
            _ = writeln!(out, "tailrace_requests_total{{{model},outcome=\"{outcome}\"}} {count}");
        }
    }
    for (name, help, read) in NUMBERS {
        out += &head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (model, stats, counts) in &models {
            _ = writeln!(out, "tailrace_{name}{{{model}}} {}", read(stats, counts));
        }
    }
    let mut histogram = |name, help, read: fn(&Counts) -> &Histogram| {
        out += &head(name, "histogram", help);
        for (model, _, counts) in &models {
            let (Histogram { counts, seconds }, mut total) = (read(counts), 0);
            for (bound, count) in BUCKETS.iter().map(f64::to_string).chain(["+Inf".to_owned()]).zip(counts) {
                total += count;
                _ = writeln!(out, "tailrace_{name}_bucket{{{model},le=\"{bound}\"}} {total}");
            }
            _ = writeln!(out, "tailrace_{name}_sum{{{model}}} {seconds}\ntailrace_{name}_count{{{model}}} {total}");
        }
    };
    histogram("time_to_first_token_seconds", "From a request's arrival", |counts| &counts.to_first_token);
    histogram("time_between_tokens_seconds", "Of one answer", |counts| &counts.between_tokens);
    out
}
