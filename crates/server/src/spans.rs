//! OpenTelemetry spans: one for a call to a model, with its answers' queue, prefill and decode inside it.
//!
//! They hold times, counts and names, and never a prompt, an answer or an error's words. Unless the process has
//! installed an exporter, they cost next to nothing.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Instant, SystemTime};

use axum::http::{HeaderMap, HeaderName};
use opentelemetry::propagation::Extractor;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue, global};
use tailrace_core::Usage;

use crate::caller::Caller;
use crate::metrics::Outcome;

const TRACER: &str = "tailrace";
/// A call may have thousands of texts to embed, and a trace of them all would help nobody.
const MAX_DETAILED_ANSWERS: usize = 8;

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(HeaderName::as_str).collect()
    }
}

pub(crate) fn parent_in(headers: &HeaderMap) -> Context {
    global::get_text_map_propagator(|propagator| propagator.extract(&Headers(headers)))
}

/// It ends when it is dropped.
pub(crate) struct CallSpan {
    context: Context,
    /// One moment on both clocks.
    began: (Instant, SystemTime),
    num_answers: AtomicUsize,
    input_tokens: AtomicUsize,
    output_tokens: AtomicUsize,
}

/// A stretch of one answer's time.
pub(crate) struct Phase {
    pub name: &'static str,
    pub from: Instant,
    pub to: Instant,
}

impl CallSpan {
    pub fn begin(caller: &Caller, model: &str, arrived: Instant) -> Self {
        let attributes = [
            KeyValue::new("gen_ai.request.model", model.to_owned()),
            KeyValue::new("tailrace.request_id", caller.request_id.clone()),
        ];
        let key = caller.name.clone().map(|name| KeyValue::new("tailrace.key", name));
        let began = (arrived, SystemTime::now() - arrived.elapsed());
        let span = SpanBuilder::from_name("request").with_kind(SpanKind::Server).with_start_time(began.1);
        let span = span.with_attributes(attributes.into_iter().chain(key));
        let context = caller.trace.with_span(span.start_with_context(&global::tracer(TRACER), &caller.trace));
        Self { context, began, num_answers: 0.into(), input_tokens: 0.into(), output_tokens: 0.into() }
    }

    pub fn set_outcome(&self, outcome: Outcome) {
        if outcome != Outcome::Completed {
            self.context.span().set_attribute(KeyValue::new("error.type", outcome.name()));
        }
        if outcome == Outcome::Failed {
            self.context.span().set_status(Status::error(outcome.name()));
        }
    }

    pub fn add_answer(&self, usage: Usage, phases: impl Iterator<Item = Phase>) {
        self.input_tokens.fetch_add(usage.prompt_tokens.unwrap_or(0), Ordering::Relaxed);
        self.output_tokens.fetch_add(usage.completion_tokens.unwrap_or(0), Ordering::Relaxed);
        if self.num_answers.fetch_add(1, Ordering::Relaxed) >= MAX_DETAILED_ANSWERS
            || !self.context.span().is_recording()
        {
            return;
        }
        let on_wall = |moment: Instant| self.began.1 + moment.saturating_duration_since(self.began.0);
        for Phase { name, from, to } in phases {
            let span = SpanBuilder::from_name(name).with_start_time(on_wall(from));
            span.start_with_context(&global::tracer(TRACER), &self.context).end_with_timestamp(on_wall(to));
        }
    }
}

impl Drop for CallSpan {
    fn drop(&mut self) {
        let count = |name, count: &AtomicUsize| KeyValue::new(name, count.load(Ordering::Relaxed) as i64);
        let span = self.context.span();
        span.set_attribute(count("gen_ai.usage.input_tokens", &self.input_tokens));
        span.set_attribute(count("gen_ai.usage.output_tokens", &self.output_tokens));
        span.end();
    }
}
