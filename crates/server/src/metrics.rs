//! Counts what the answers of a model come to.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tailrace_core::{Error, ErrorKind, Event, EventStream};

/// In seconds.
pub(crate) const BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 300.0];

#[derive(Clone, Copy)]
enum Outcome {
    Completed,
    Refused,
    Failed,
    Cancelled,
}

pub(crate) const OUTCOMES: [&str; 4] = ["completed", "refused", "failed", "cancelled"];

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Counts>);

#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub requests: [usize; OUTCOMES.len()],
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub guessed_tokens: usize,
    pub to_first_token: Histogram,
    pub between_tokens: Histogram,
}

#[derive(Clone, Default)]
pub(crate) struct Histogram {
    /// The last is for what is over every bound.
    pub counts: [usize; BUCKETS.len() + 1],
    pub seconds: f64,
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        self.counts[BUCKETS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.seconds += time.as_secs_f64();
    }
}

impl Metrics {
    pub fn counts(&self) -> MutexGuard<'_, Counts> {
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
