//! Watches a call's answers go by, for the metrics, the spans and the log.

use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use prometheus_client::metrics::histogram::Histogram;
use tailrace_core::{Error, Event, EventStream, Usage};

use crate::caller::Caller;
use crate::metrics::{Metrics, Outcome};
use crate::spans::{CallSpan, Phase};

pub(crate) struct CallWatch {
    pub arrived: Instant,
    metrics: Arc<Metrics>,
    span: CallSpan,
    request_id: String,
    /// Nobody waits for a batch's line, so its times would only spoil the histograms.
    is_timed: bool,
}

/// One answer. It is counted when it ends, or else when it is dropped.
struct Watch {
    call: Arc<CallWatch>,
    scheduled: Option<Instant>,
    first_token: Option<Instant>,
    last_token: Option<Instant>,
    usage: Usage,
    is_counted: bool,
}

impl CallWatch {
    pub fn begin(metrics: &Arc<Metrics>, caller: &Caller, model: &str) -> Arc<Self> {
        let arrived = Instant::now();
        Arc::new(Self {
            arrived,
            metrics: Arc::clone(metrics),
            span: CallSpan::begin(caller, model, arrived),
            request_id: caller.request_id.clone(),
            is_timed: !caller.is_background,
        })
    }

    pub fn count(&self, outcome: Outcome) {
        self.metrics.requests(outcome).inc();
        self.span.set_outcome(outcome);
    }

    /// Passes on the `events` of one of its answers.
    pub fn follow(self: &Arc<Self>, events: EventStream) -> EventStream {
        let mut watch = Watch {
            call: Arc::clone(self),
            scheduled: None,
            first_token: None,
            last_token: None,
            usage: Usage::default(),
            is_counted: false,
        };
        events.inspect(move |event| watch.see(event)).boxed()
    }

    fn time(&self, histogram: &Histogram, from: Instant, to: Instant) {
        if self.is_timed {
            histogram.observe(to.saturating_duration_since(from).as_secs_f64());
        }
    }
}

impl Watch {
    fn see(&mut self, event: &Result<Event, Error>) {
        let (CallWatch { metrics, arrived, .. }, now) = (&*self.call, Instant::now());
        match event {
            Ok(Event::Start(start)) => {
                self.scheduled = start.scheduled_at;
                self.usage = start.usage;
                self.scheduled.inspect(|&scheduled| self.call.time(&metrics.in_queue, *arrived, scheduled));
            }
            Ok(Event::Piece(_)) => {
                self.first_token.get_or_insert(now);
                match self.last_token.replace(now) {
                    Some(last) => self.call.time(&metrics.between_tokens, last, now),
                    None => self.call.time(&metrics.to_first_token, *arrived, now),
                }
            }
            Ok(Event::End(end)) => {
                self.usage = end.usage;
                self.call.time(&metrics.to_last_token, *arrived, now);
                metrics.prompt_tokens.inc_by(end.usage.prompt_tokens.unwrap_or(0) as u64);
                metrics.cached_tokens.inc_by(end.usage.cached_tokens as u64);
                metrics.generated_tokens.inc_by(end.usage.completion_tokens.unwrap_or(0) as u64);
                metrics.guessed_tokens.inc_by(end.usage.guessed_tokens as u64);
                self.finish(Outcome::Completed);
            }
            Err(_) => self.finish(Outcome::Failed),
        }
    }

    fn finish(&mut self, outcome: Outcome) {
        if std::mem::replace(&mut self.is_counted, true) {
            return;
        }
        self.call.count(outcome);
        let phases = self.phases(Instant::now());
        let [queue_ms, prefill_ms, decode_ms] =
            phases.each_ref().map(|phase| phase.as_ref().map(|it| (it.to - it.from).as_micros() as f64 / 1e3));
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = self.usage;
        let (request_id, outcome) = (&self.call.request_id, outcome.name());
        tracing::debug!(
            request_id,
            outcome,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            queue_ms,
            prefill_ms,
            decode_ms
        );
        self.call.span.add_answer(self.usage, phases.into_iter().flatten());
    }

    /// Of a remote endpoint, the queue cannot be told from the prefill. Nor can it before the first token.
    fn phases(&self, now: Instant) -> [Option<Phase>; 3] {
        let arrived = self.call.arrived;
        [
            self.scheduled.map(|to| Phase { name: "queue", from: arrived, to }),
            self.first_token.map(|to| Phase { name: "prefill", from: self.scheduled.unwrap_or(arrived), to }),
            self.first_token.map(|from| Phase { name: "decode", from, to: now }),
        ]
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.finish(Outcome::Cancelled);
    }
}
