//! Turns requests into tokens, schedules them on a [`Backend`], and turns tokens back into text.
//!
//! One thread runs the steps; `step.rs` is the place to start reading. Templates, tokenising, detokenising and stop
//! strings run on the caller's side of a channel, so a slow client cannot hold up a step.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod admission;
mod cache;
mod grammar;
mod input;
mod output;
mod reply;
mod sampling;
mod scheduler;
mod sequence;
#[cfg(test)]
mod simulation;
mod speculation;
mod step;
mod step_lock;
mod step_loop;
mod syntax;
mod templated;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text;
mod update;
mod watchdog;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
pub use speculation::Speculation;
pub use step_lock::StepLock;
use tailrace_arch::Classifier;
use tailrace_backend::{Backend, Placement};
use tailrace_checkpoint::TextFiles;
use tailrace_core::{BoxFuture, Error, EventStream, Generate, ModelInfo, Request, Stats, TokenSpan, filled};
pub use templated::Templated;
pub use text::{Text, TextError, token_counter};

use crate::admission::{Admission, Limits};
use crate::input::{Answers, ClassifierInput, GeneratorInput, InputProcessor};
use crate::sampling::MaskThreads;
use crate::scheduler::Ticket;
use crate::step::Stepper;
use crate::step_loop::{Arrival, StepLoop};
use crate::watchdog::Watchdog;

#[derive(Clone, Debug)]
pub struct Options {
    /// The requests that may wait beside a full batch.
    pub max_queue: usize,
    pub prefix_cache: bool,
    /// How long a client may leave its tokens unread before its request is dropped.
    pub stall_limit: Duration,
    /// The time after which a step counts as stuck. `None` goes by the model and by its steps so far.
    pub step_timeout: Option<Duration>,
    pub step_lock: StepLock,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_queue: 256,
            prefix_cache: true,
            stall_limit: Duration::from_secs(30),
            step_timeout: None,
            step_lock: StepLock::default(),
        }
    }
}

/// A model in this process. Its thread ends when it is dropped and its last answer is done.
pub struct Engine {
    info: ModelInfo,
    input: InputProcessor,
    admission: Admission,
    num_requests: AtomicU64,
    step_loop: StepLoop,
}

impl Engine {
    /// Starts a language model.
    pub fn start(
        id: &str,
        text: Text,
        backend: Box<dyn Backend>,
        speculation: Speculation,
        options: &Options,
    ) -> io::Result<Self> {
        let capacity = backend.capacity();
        let mask_threads = MaskThreads::spawn(capacity.workers)?;
        let input = GeneratorInput::new(text, Limits::of(capacity), options.prefix_cache, mask_threads);
        Self::with_input(id, InputProcessor::Generator(Arc::new(input)), backend, speculation, options)
    }

    /// Starts a model that answers with labels.
    pub fn start_classifier(
        id: &str,
        files: &TextFiles,
        classifier: Classifier,
        backend: Box<dyn Backend>,
        options: &Options,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let input = ClassifierInput::new(files, classifier, Limits::of(backend.capacity()))?;
        Ok(Self::with_input(id, InputProcessor::Classifier(Arc::new(input)), backend, Speculation::Off, options)?)
    }

    fn with_input(
        id: &str,
        input: InputProcessor,
        backend: Box<dyn Backend>,
        speculation: Speculation,
        options: &Options,
    ) -> io::Result<Self> {
        let capacity = backend.capacity();
        let max_requests = capacity.max_batch.saturating_add(options.max_queue);
        let Placement { description, shards, is_on_gpu } = backend.placement();
        let info = filled!(ModelInfo {
            id: id.to_owned(),
            context: Some(Limits::of(capacity).max_len()),
            max_batch: Some(capacity.max_batch),
            max_requests: Some(max_requests),
            has_chat_template: matches!(&input, InputProcessor::Generator(it) if it.text.template_error().is_none()),
            is_classifier: matches!(input, InputProcessor::Classifier(_)),
            device: description,
            tensor_parallel: Some(shards),
            is_on_gpu,
        });
        let watchdog = Watchdog::new(options.step_timeout, capacity.weight_bytes);
        let stepper = Stepper::new(backend, speculation, options.stall_limit);
        let step_loop = StepLoop::spawn(stepper, options.step_lock.clone(), watchdog)?;
        Ok(Self { info, input, admission: Admission::new(max_requests), num_requests: AtomicU64::new(0), step_loop })
    }

    /// To the scheduler these are one request, which shares the batch evenly with others.
    async fn admit(&self, requests: Vec<Request>) -> Result<Vec<EventStream>, Error> {
        let permits = requests.iter().map(|_| self.admission.permit()).collect::<Result<Vec<_>, _>>()?;
        let request = self.num_requests.fetch_add(1, Ordering::Relaxed);
        let mut streams = Vec::with_capacity(requests.len());
        for answers in Answers::group(requests.into_iter().zip(permits)) {
            let ticket = Ticket { request, priority: answers.request.priority };
            let (sequences, events): (_, Vec<_>) = self.input.clone().prepare(answers).await?.into_iter().unzip();
            self.step_loop.submit(Arrival { sequences, ticket })?;
            streams.extend(events);
        }
        Ok(streams)
    }
}

impl Generate for Engine {
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        self.admit(vec![request]).map(|streams| streams?.pop().ok_or_else(Error::bug)).boxed()
    }

    fn generate_all(&self, requests: Vec<Request>) -> BoxFuture<'_, Result<Vec<EventStream>, Error>> {
        self.admit(requests).boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.info
    }

    fn health(&self) -> Result<Stats, Error> {
        let mut stats = self.step_loop.stats()?;
        // Requests that are being prepared, or arrived during this step, are not in the scheduler yet.
        stats.waiting = stats.waiting.max(self.admission.num_admitted().saturating_sub(stats.running));
        Ok(stats)
    }

    fn tokenize(&self, text: String) -> BoxFuture<'_, Result<Vec<TokenSpan>, Error>> {
        async move {
            let _permit = self.admission.permit()?;
            self.input.clone().tokenize(text).await
        }
        .boxed()
    }
}
