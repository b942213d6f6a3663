//! Turns requests into tokens, schedules them on a [`Backend`], and turns tokens back into text.
//!
//! One thread runs the step loop. Templates, tokenising, detokenising and stop strings run on the
//! caller's side of a channel, so nothing that a client does can hold up a step.

mod admission;
mod answer;
mod sampler;
mod scheduler;
mod speculation;
mod step_loop;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
pub use speculation::Speculation;
use tailrace_core::{BoxFuture, Error, ErrorKind, EventStream, Generate, ModelInfo, Request, Stats};
use tailrace_model::{BLOCK_TOKENS, Backend};
pub use text::{Text, TextError};

use crate::admission::{Limits, Places};
use crate::answer::Narrator;
use crate::scheduler::Sequence;
use crate::step_loop::{StepLoop, Stepper};

#[derive(Clone, Debug)]
pub struct Options {
    /// Requests that may wait beside a full batch.
    pub max_queue: usize,
    pub prefix_cache: bool,
    /// How long a client may leave its tokens unread before its request is dropped.
    pub stall_limit: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { max_queue: 256, prefix_cache: true, stall_limit: Duration::from_secs(30) }
    }
}

/// A model in this process. Its thread ends when it is dropped and its last answer is done.
pub struct Engine {
    info: ModelInfo,
    text: Arc<Text>,
    limits: Limits,
    places: Places,
    step_loop: StepLoop,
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
        Ok(Self {
            info: ModelInfo {
                id: id.to_owned(),
                context: limits.max_len(),
                max_requests: Some(max_requests),
                has_chat_template: text.has_chat_template(),
                device: backend.describe(),
            },
            limits,
            places: Places::new(max_requests),
            step_loop: StepLoop::spawn(Stepper::new(backend, speculation, text.end_ids().to_vec(), options))?,
            text: Arc::new(text),
        })
    }

    async fn admit(&self, mut request: Request) -> Result<EventStream, Error> {
        request.validate()?;
        let place = self.places.take()?;
        if request.sampling.temperature > 0.0 {
            request.sampling.seed.get_or_insert_with(|| fastrand::u64(..1 << 53));
        } else {
            request.sampling.seed = None;
        }
        let (text, limits) = (Arc::clone(&self.text), self.limits);
        let prepare = move || {
            let prompt = text.encode(&request.prompt, limits.max_len())?;
            let max_len = limits.check(&prompt.ids, &request)?;
            let (sequence, updates) = Sequence::new(&prompt.ids, max_len, &request, place.clone());
            Ok((sequence, Narrator::new(text, prompt, request, updates, place)))
        };
        let prepared = tokio::task::spawn_blocking(prepare).await;
        let (sequence, narrator) =
            prepared.map_err(|_| Error::new(ErrorKind::Failed, "the prompt could not be prepared"))??;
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
        let stats = self.step_loop.stats()?;
        // Requests that arrived during this step are not in the scheduler yet.
        Ok(Stats { waiting: stats.waiting.max(self.places.taken().saturating_sub(stats.running)), ..stats })
    }
}
