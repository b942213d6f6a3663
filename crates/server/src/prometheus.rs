//! Writes the metrics of a server's models in Prometheus's text format.

use std::fmt::Write;

use tailrace_core::Stats;

use crate::Served;
use crate::metrics::{BUCKETS, Counts, Histogram, OUTCOMES};

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Reading = fn(&Stats, &Counts) -> f64;

#[rustfmt::skip]
const NUMBERS: [(&str, &str, Reading); 11] = [
    ("requests_waiting", "Requests in the queue", |stats, _| stats.waiting as f64),
    ("requests_running", "Requests in the batch", |stats, _| stats.running as f64),
    ("kv_blocks_used", "KV blocks that running requests hold", |stats, _| stats.kv_blocks_used as f64),
    ("kv_blocks", "KV blocks in all", |stats, _| stats.kv_blocks_total as f64),
    ("prompt_tokens_total", "Prompt tokens of completed requests", |_, counts| counts.prompt_tokens as f64),
    ("cached_tokens_total", "Prompt tokens that the prefix cache supplied", |_, counts| counts.cached_tokens as f64),
    ("generated_tokens_total", "Tokens of completed answers", |_, counts| counts.generated_tokens as f64),
    ("guessed_tokens_total", "Generated tokens that speculation drafted", |_, counts| counts.guessed_tokens as f64),
    ("steps_total", "Steps of the engine", |stats, _| stats.steps.count as f64),
    ("step_seconds_total", "Time in steps", |stats, _| stats.steps.time.as_secs_f64()),
    ("step_serial_seconds_total", "Time in steps, outside the forward pass", |stats, _| stats.steps.serial_time.as_secs_f64()),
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
