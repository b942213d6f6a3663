//! Turns requests into tokens, schedules them on a [`Backend`], and turns tokens back into text.
//!
//! One thread runs the steps; `step.rs` is the place to start reading. Templates, tokenising, detokenising and stop
//! strings run on the caller's side of a channel, so a slow client cannot hold up a step.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod adapters;
mod admission;
mod cache;
mod grammar;
mod images;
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
mod task;
mod templated;
mod tenant;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text;
mod update;
mod watchdog;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
pub use speculation::Speculation;
pub use step_lock::StepLock;
use tailrace_arch::{Meaning, Pooler, Vision};
use tailrace_backend::{AdapterLoader, Backend, ImageEncoder, Placement};
use tailrace_checkpoint::TextFiles;
use tailrace_core::{
    Adapters, BoxFuture, Error, EventStream, Generate, MemoryUse, ModelInfo, PromptToken, Request, Stats, TokenSpan,
};
pub use templated::Templated;
pub use text::{ChatFeatures, Text, TextError, ToolSupport, token_counter};

use crate::adapters::{Lease, Registry};
use crate::admission::{Admission, AdmissionPermit, Limits};
use crate::images::{Encoder, PictureCache};
use crate::input::lanes::Work;
use crate::input::{Answers, GeneratorInput, ImageInput, InputProcessor, PoolerInput, Prepared};
use crate::sampling::MaskThreads;
use crate::scheduler::Ticket;
use crate::step::Stepper;
use crate::step_loop::{Arrival, StepLoop};
use crate::tenant::{Class, Tenant};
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
    /// The bytes that the weights of adapters may take.
    pub adapter_memory: usize,
    /// The most pictures in one request.
    pub max_images: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_queue: 256,
            prefix_cache: true,
            stall_limit: Duration::from_secs(30),
            step_timeout: None,
            step_lock: StepLock::default(),
            adapter_memory: 2 << 30,
            max_images: 32,
        }
    }
}

type StartError = Box<dyn std::error::Error + Send + Sync>;

/// A model that has been loaded onto its device.
pub struct Parts {
    pub backend: Box<dyn Backend>,
    /// An error says why the model cannot read pictures.
    pub vision: Result<(Vision, Box<dyn ImageEncoder>), String>,
    /// `None` for a back end that takes no adapters.
    pub adapter_loader: Option<Arc<dyn AdapterLoader>>,
    /// The folder of the adapter that the model is. `backend` is then its base.
    pub own_adapter: Option<PathBuf>,
    pub memory: Option<MemoryUse>,
}

/// A model in this process. Its thread ends when it is dropped and its last answer is done.
pub struct Engine {
    info: ModelInfo,
    input: InputProcessor,
    admission: Admission,
    /// Background requests have places of their own, and so never make a live one be refused.
    background_admission: Admission,
    adapters: Registry,
    num_requests: AtomicU64,
    step_loop: StepLoop,
}

impl From<Box<dyn Backend>> for Parts {
    fn from(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            vision: Err("it has no vision tower".to_owned()),
            adapter_loader: None,
            own_adapter: None,
            memory: None,
        }
    }
}

impl Engine {
    /// Starts a language model.
    pub fn start(
        id: &str,
        text: Text,
        parts: Parts,
        speculation: Speculation,
        options: &Options,
    ) -> Result<Self, StartError> {
        let adapters = registry(&parts, options)?;
        let capacity = parts.backend.capacity();
        let mut encoder = None;
        let images = parts.vision.map(|(vision, tower)| {
            let cache = Arc::new(PictureCache::default());
            encoder = Some(Encoder::new(tower, Arc::clone(&cache)));
            ImageInput::new(
                vision,
                options.max_images,
                capacity.indivisible_rows > 0,
                options.prefix_cache.then_some(cache),
            )
        });
        let mask_threads = MaskThreads::spawn(capacity)?;
        let input = GeneratorInput::new(text, images, Limits::of(capacity), options.prefix_cache, mask_threads);
        let input = InputProcessor::Generator(Arc::new(input));
        Self::with_input(id, input, parts.backend, (speculation, encoder), adapters, options)
            .map(|engine| engine.taking(parts.memory))
    }

    /// Starts a model that classifies, embeds or reranks.
    pub fn start_pooler(
        id: &str,
        files: &TextFiles,
        pooler: Pooler,
        parts: Parts,
        options: &Options,
    ) -> Result<Self, StartError> {
        let adapters = registry(&parts, options)?;
        let input = PoolerInput::new(files, pooler, Limits::of(parts.backend.capacity()), options.prefix_cache)?;
        Self::with_input(
            id,
            InputProcessor::Pooler(Arc::new(input)),
            parts.backend,
            (Speculation::Off, None),
            adapters,
            options,
        )
        .map(|engine| engine.taking(parts.memory))
    }

    fn taking(mut self, memory: Option<MemoryUse>) -> Self {
        self.info.memory = memory;
        self
    }

    /// Registers an adapter, whose weights are loaded at their first use. This blocks.
    pub fn add_adapter(&self, name: &str, folder: &Path) -> Result<(), Error> {
        self.adapters.add(name, folder)
    }

    fn with_input(
        id: &str,
        input: InputProcessor,
        backend: Box<dyn Backend>,
        (speculation, encoder): (Speculation, Option<Encoder>),
        adapters: Registry,
        options: &Options,
    ) -> Result<Self, StartError> {
        let capacity = backend.capacity();
        let max_requests = capacity.max_batch.saturating_add(options.max_queue);
        let Placement { description, shards, is_on_gpu, failed_graph_captures } = backend.placement();
        let mut info = ModelInfo {
            id: id.to_owned(),
            context: Some(Limits::of(capacity).max_len()),
            max_batch: Some(capacity.max_batch),
            max_requests: Some(max_requests),
            reads_images: encoder.is_some(),
            device: description,
            tensor_parallel: Some(shards),
            is_on_gpu,
            ..ModelInfo::default()
        };
        match &input {
            InputProcessor::Generator(input) => info.has_chat_template = input.text.template_error().is_none(),
            InputProcessor::Pooler(input) => match &input.pooler.meaning {
                Meaning::Labels(classifier) => {
                    (info.is_classifier, info.is_reranker) = (true, classifier.labels.len() == 1)
                }
                Meaning::Embedding { size, .. } => info.embedding_size = Some(*size),
            },
        }
        let watchdog = Watchdog::new(options.step_timeout, capacity.weight_bytes);
        let mut stepper = Stepper::new(backend, speculation, options.stall_limit);
        stepper.encoder = encoder;
        let step_loop = StepLoop::spawn(stepper, options.step_lock.clone(), watchdog, failed_graph_captures)?;
        let [admission, background_admission] = [(); 2].map(|()| Admission::new(max_requests));
        Ok(Self { info, input, admission, background_admission, adapters, num_requests: AtomicU64::new(0), step_loop })
    }

    /// To the scheduler these are one request, which shares the batch evenly with others.
    async fn admit(&self, requests: Vec<Request>) -> Result<Vec<EventStream>, Error> {
        requests.iter().try_for_each(|request| task::check(&self.info, request))?;
        let Some(first) = requests.first() else { return Ok(Vec::new()) };
        let (number, tenant) = (self.num_requests.fetch_add(1, Ordering::Relaxed), Tenant::of(first));
        let first_ticket = Ticket::new(number, first);
        let mut streams = Vec::with_capacity(requests.len());
        let mut submit = |prepared: Prepared, ticket, is_line| {
            let (sequences, events): (_, Vec<_>) = prepared.into_iter().unzip();
            streams.extend(events);
            self.step_loop.submit(Arrival { sequences, ticket, is_line })
        };
        match &self.input {
            InputProcessor::Generator(input) => {
                let permits = requests.iter().map(|_| self.permit(tenant)).collect::<Result<Vec<_>, _>>()?;
                let adapter = self.lease(&requests).await?;
                for answers in Answers::group(requests.into_iter().zip(permits)) {
                    let ticket = Ticket::new(number, &answers.request);
                    submit(Arc::clone(input).prepare(answers, adapter.clone()).await?, ticket, false)?;
                }
            }
            InputProcessor::Pooler(input) => {
                let (input, permit) = (Arc::clone(input), self.permit(tenant)?);
                let adapter = self.lease(&requests).await?;
                let work = Work::on_prompts(&requests);
                submit(
                    work.run(move |caller| input.prepare(requests, adapter, permit, caller)).await?,
                    first_ticket,
                    true,
                )?;
            }
        }
        Ok(streams)
    }

    fn permit(&self, tenant: Tenant) -> Result<AdmissionPermit, Error> {
        match tenant.class {
            Class::Live => self.admission.permit(tenant),
            Class::Background => self.background_admission.permit(tenant),
        }
    }

    /// A call has one adapter. If it held one while it waited for room for another, it could wait forever.
    async fn lease(&self, requests: &[Request]) -> Result<Option<Lease>, Error> {
        let name = requests.first().and_then(|request| request.adapter.as_deref());
        if requests.iter().any(|request| request.adapter.as_deref() != name) {
            return Err(Error::invalid("the prompts of one call must have one adapter; send a call for each"));
        }
        self.adapters.lease(name).await
    }

    /// Does work on the tokenizer alone, which still takes a place in the queue.
    fn beside_steps<T: Send + 'static>(
        &self,
        tenant: Tenant,
        work: Work,
        task: impl FnOnce(&InputProcessor) -> Result<T, Error> + Send + 'static,
    ) -> BoxFuture<'_, Result<T, Error>> {
        async move {
            let (input, _permit) = (self.input.clone(), self.permit(tenant)?);
            work.run(move |_| task(&input)).await
        }
        .boxed()
    }
}

fn registry(parts: &Parts, options: &Options) -> Result<Registry, Error> {
    let mut registry = Registry::new(parts.adapter_loader.clone(), options.adapter_memory);
    parts.own_adapter.iter().try_for_each(|folder| registry.set_own(folder))?;
    Ok(registry)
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
        self.beside_steps(Tenant::default(), Work::Text(text.len()), move |input| {
            text::token_spans(input.tokenizer(), &text)
        })
    }

    fn prompt_tokens(&self, request: Request) -> BoxFuture<'_, Result<Vec<PromptToken>, Error>> {
        let (tenant, work) = (Tenant::of(&request), Work::on_prompt(&request));
        self.beside_steps(tenant, work, move |input| Ok(text::spelled(input.tokenizer(), &input.prompt_ids(&request)?)))
    }

    fn detokenize(&self, ids: Vec<u32>) -> BoxFuture<'_, Result<String, Error>> {
        self.beside_steps(Tenant::default(), Work::Text(ids.len()), move |input| {
            text::detokenize(input.tokenizer(), &ids)
        })
    }

    fn adapters(&self) -> Option<&dyn Adapters> {
        Some(&self.adapters)
    }
}
