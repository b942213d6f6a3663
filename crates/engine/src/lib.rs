//! Turns requests into tokens, schedules them on a [`Backend`], and turns tokens back into text.
//!
//! One thread runs the step loop. Templates, tokenising, detokenising and stop strings run on the
//! caller's side of a channel, so a slow client cannot hold up a step.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod admission;
mod answer;
mod classifier;
mod cores;
mod grammar;
mod reception;
mod reply;
mod sampler;
mod scheduler;
mod speculation;
mod step_loop;
mod templated;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text;
mod thread;

use std::sync::Arc;
use std::time::Duration;

pub use classifier::Classifier;
pub use cores::Cores;
use futures_util::FutureExt;
pub use speculation::Speculation;
use tailrace_core::{BoxFuture, Error, ErrorKind, EventStream, Generate, ModelInfo, Request, Stats, TokenSpan, filled};
use tailrace_model::{BLOCK_TOKENS, Backend, Placement};
pub use templated::Templated;
pub use text::{Text, TextError, token_counter};
use tokio::sync::Semaphore;

use crate::admission::{Limits, Places};
use crate::reception::Reception;
use crate::step_loop::{StepLoop, Stepper};

#[derive(Clone, Debug)]
pub struct Options {
    /// Requests that may wait beside a full batch.
    pub max_queue: usize,
    pub prefix_cache: bool,
    /// How long a client may leave its tokens unread before its request is dropped.
    pub stall_limit: Duration,
    /// After which the engine counts as stuck. `None` goes by the model and by its steps so far.
    pub step_timeout: Option<Duration>,
    pub cores: Cores,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_queue: 256,
            prefix_cache: true,
            stall_limit: Duration::from_secs(30),
            step_timeout: None,
            cores: Cores::default(),
        }
    }
}

/// A model in this process. Its thread ends when it is dropped and its last answer is done.
pub struct Engine {
    info: ModelInfo,
    reception: Arc<Reception>,
    places: Places,
    step_loop: StepLoop,
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    // More at once would only take the cores from running answers.
    static PREPARING: Semaphore = Semaphore::const_new(4);
    let permit = PREPARING.acquire().await;
    tokio::task::spawn_blocking(move || (work(), permit).0)
        .await
        .map_err(|_| Error::new(ErrorKind::Failed, "the prompt could not be prepared"))?
}

/// What an engine and a classifier both say of their model.
fn describe(id: &str, backend: &dyn Backend, context: usize, max_requests: usize) -> ModelInfo {
    let Placement { description, shards, is_on_gpu } = backend.placement();
    filled!(ModelInfo {
        id: id.to_owned(),
        context: Some(context),
        max_batch: Some(backend.capacity().max_batch),
        max_requests: Some(max_requests),
        device: description,
        tensor_parallel: Some(shards),
        is_on_gpu,
    })
}

fn not_finite() -> Error {
    Error::new(ErrorKind::Failed, "the model's logits are not finite; its weights may be damaged")
}

impl Engine {
    pub fn start(
        id: &str,
        text: Text,
        backend: Box<dyn Backend>,
        speculation: Speculation,
        options: &Options,
    ) -> std::io::Result<Self> {
        let capacity = backend.capacity();
        let limits = Limits {
            context: capacity.context,
            kv_tokens: capacity.kv_blocks * BLOCK_TOKENS,
            vocab_size: capacity.vocab_size,
        };
        let max_requests = capacity.max_batch.saturating_add(options.max_queue);
        let mut info = describe(id, &*backend, limits.max_len(), max_requests);
        info.has_chat_template = text.template_error().is_none();
        Ok(Self {
            info,
            reception: Arc::new(Reception::new(text, limits)),
            places: Places::new(max_requests),
            step_loop: StepLoop::spawn(Stepper::new(backend, speculation, options), options)?,
        })
    }

    async fn admit(&self, request: Request) -> Result<EventStream, Error> {
        request.validate()?;
        let (place, reception) = (self.places.take()?, Arc::clone(&self.reception));
        let (sequence, narrator) = off_thread(move || reception.prepare(request, place)).await?;
        self.step_loop.submit(sequence)?;
        Ok(narrator.into_stream())
    }
}

impl Generate for Engine {
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        self.admit(request).boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.info
    }

    fn health(&self) -> Result<Stats, Error> {
        let mut stats = self.step_loop.stats()?;
        // Requests that arrived during this step are not in the scheduler yet.
        stats.waiting = stats.waiting.max(self.places.taken().saturating_sub(stats.running));
        Ok(stats)
    }

    fn tokenize(&self, prompt: String) -> BoxFuture<'_, Result<Vec<TokenSpan>, Error>> {
        let text = Arc::clone(&self.reception.text);
        off_thread(move || text.token_spans(&prompt)).boxed()
    }
}
