//! What a model's answers come to, and how Prometheus reads that.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tailrace_core::{Error, ErrorKind, Stats};

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// In seconds.
const BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 300.0];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Completed,
    Refused,
    Failed,
    Cancelled,
}

/// One model's.
#[derive(Debug)]
pub(crate) struct Metrics {
    requests: [Counter; Outcome::ALL.len()],
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub guessed_tokens: Counter,
    pub in_queue: Histogram,
    pub to_first_token: Histogram,
    pub between_tokens: Histogram,
    pub to_last_token: Histogram,
}

/// One model, as a scrape finds it.
#[derive(Debug)]
pub(crate) struct Reading {
    pub model: String,
    /// The type and the description of what it runs on, unless it is remote.
    pub device: Option<(&'static str, String)>,
    pub stats: Stats,
    pub metrics: Arc<Metrics>,
}

#[derive(Debug)]
struct Scrape(Vec<Reading>);

/// A metric's name and help, and how to read it. A counter's name gets `_total` when it is written.
type EngineRow<T> = (&'static str, &'static str, fn(&Stats) -> T);
type RequestRow<T> = (&'static str, &'static str, fn(&Metrics) -> &T);

#[rustfmt::skip]
const GAUGES: [EngineRow<usize>; 5] = [
    ("requests_waiting", "Live requests in the queue", |stats| stats.waiting),
    ("requests_running", "Live requests in the batch", |stats| stats.running),
    ("requests_background", "Lines of batches that run or wait", |stats| stats.background),
    ("kv_blocks_used", "KV blocks that running requests hold", |stats| stats.kv_blocks_used),
    ("kv_blocks", "KV blocks in all", |stats| stats.kv_blocks_total),
];

#[rustfmt::skip]
const ENGINE_COUNTERS: [EngineRow<f64>; 5] = [
    ("preemptions", "Sequences that lost their room to others", |stats| stats.preemptions as f64),
    ("steps", "Steps of the engine", |stats| stats.steps.count as f64),
    ("step_seconds", "Time in steps", |stats| stats.steps.time.as_secs_f64()),
    ("step_serial_seconds", "Time in steps, outside the forward pass", |stats| stats.steps.serial_time.as_secs_f64()),
    ("graph_captures_failed", "Kinds of steps that could not become a CUDA graph", |stats| stats.steps.failed_graph_captures as f64),
];

#[rustfmt::skip]
const COUNTERS: [RequestRow<Counter>; 4] = [
    ("prompt_tokens", "Prompt tokens of completed requests", |metrics| &metrics.prompt_tokens),
    ("cached_tokens", "Prompt tokens that the prefix cache supplied", |metrics| &metrics.cached_tokens),
    ("generated_tokens", "Tokens of completed answers", |metrics| &metrics.generated_tokens),
    ("guessed_tokens", "Generated tokens that speculation drafted", |metrics| &metrics.guessed_tokens),
];

#[rustfmt::skip]
const HISTOGRAMS: [RequestRow<Histogram>; 4] = [
    ("queue_time_seconds", "From a request's arrival until its prompt is read", |metrics| &metrics.in_queue),
    ("time_to_first_token_seconds", "From a request's arrival", |metrics| &metrics.to_first_token),
    ("time_between_tokens_seconds", "Of one answer", |metrics| &metrics.between_tokens),
    ("request_latency_seconds", "From a request's arrival to the end of its answer", |metrics| &metrics.to_last_token),
];

impl Outcome {
    const ALL: [Self; 4] = [Self::Completed, Self::Refused, Self::Failed, Self::Cancelled];

    /// Of a request that was never admitted.
    pub fn of_refusal(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Malformed | ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Overloaded => Self::Refused,
            _ => Self::Failed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Refused => "refused",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Default::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            guessed_tokens: Counter::default(),
            in_queue: Histogram::new(BUCKETS),
            to_first_token: Histogram::new(BUCKETS),
            between_tokens: Histogram::new(BUCKETS),
            to_last_token: Histogram::new(BUCKETS),
        }
    }
}

impl Metrics {
    pub fn requests(&self, outcome: Outcome) -> &Counter {
        &self.requests[outcome as usize]
    }
}

pub(crate) fn write(readings: Vec<Reading>) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("tailrace"), String::new());
    registry.register_collector(Box::new(Scrape(readings)));
    text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

impl Scrape {
    /// Writes one metric, with a series for each model.
    fn family<M: EncodeMetric>(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        (name, help, kind): (&str, &str, MetricType),
        read: impl Fn(&Reading) -> M,
    ) -> fmt::Result {
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        self.0.iter().try_for_each(|it| read(it).encode(family.encode_family(&[("model", it.model.as_str())])?))
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut requests =
            encoder.encode_descriptor("requests", "Requests, by how they ended", None, MetricType::Counter)?;
        for (reading, outcome) in self.0.iter().flat_map(|reading| Outcome::ALL.map(|outcome| (reading, outcome))) {
            let labels = [("model", reading.model.as_str()), ("outcome", outcome.name())];
            reading.metrics.requests(outcome).encode(requests.encode_family(&labels)?)?;
        }
        let mut devices = encoder.encode_descriptor("device_info", "What a model runs on", None, MetricType::Gauge)?;
        for reading in &self.0 {
            if let Some((kind, device)) = &reading.device {
                let labels = [("model", reading.model.as_str()), ("type", kind), ("device", device)];
                ConstGauge::new(1).encode(devices.encode_family(&labels)?)?;
            }
        }
        for (name, help, read) in GAUGES {
            self.family(&mut encoder, (name, help, MetricType::Gauge), |it| ConstGauge::new(read(&it.stats) as i64))?;
        }
        for (name, help, read) in ENGINE_COUNTERS {
            self.family(&mut encoder, (name, help, MetricType::Counter), |it| ConstCounter::new(read(&it.stats)))?;
        }
        for (name, help, read) in COUNTERS {
            self.family(&mut encoder, (name, help, MetricType::Counter), |it| read(&it.metrics).clone())?;
        }
        for (name, help, read) in HISTOGRAMS {
            self.family(&mut encoder, (name, help, MetricType::Histogram), |it| read(&it.metrics).clone())?;
        }
        Ok(())
    }
}
