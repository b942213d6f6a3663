//! Tailrace runs an open language model and streams its tokens.
//!
//! ```no_run
//! use tailrace::{Answer, Options, Prompt, Request};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let model = tailrace::open("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
//! let mut request = Request::new(Prompt::Text("Once upon a time".to_owned()));
//! request.max_tokens = Some(50);
//! let answer = tokio::runtime::Runtime::new()?.block_on(async { Answer::collect(model.generate(request).await?).await })?;
//! println!("{}", answer.text());
//! # Ok(())
//! # }
//! ```

mod calibration;
#[doc(hidden)]
pub mod flags;
#[doc(hidden)]
pub mod inspect;
mod placement;
mod speculate;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tailrace_checkpoint::TextFiles;
use tailrace_checkpoint::read_text;
use tailrace_client::Client;
pub use tailrace_client::{Dialect, Options as RemoteOptions};
pub use tailrace_core::{
    AdapterInfo, Adapters, Answer, BoxFuture, Candidate, ChatOptions, ClassifyOptions, Constraint, EmbedOptions, End,
    Error, ErrorKind, Event, EventStream, FinishReason, Generate, Image, ImageSource, Implied, Label, MemoryUse,
    Message, ModelInfo, NewAdapter, NextTurn, Piece, Prompt, PromptToken, Request, Sampling, ScoreFunction, Side,
    Start, Stats, StepTotals, Task, Token, TokenSpan, ToolCall, ToolChoice, Truncation, Usage,
};
use tailrace_engine::{Engine, Parts, Speculation, StepLock, Templated, Text};
use tailrace_fetch::HubSettings;
use tailrace_model::{Loaded, Model, Precision, Shards, StepTraces};
use tailrace_package::Package;

use crate::calibration::calibration;
use crate::placement::Device;
use crate::speculate::Speculate;

/// The models of a process run one step at a time.
static STEP_LOCK: LazyLock<StepLock> = LazyLock::new(StepLock::default);

/// How to load or call a model. Whatever is `None` gets the default of the flag with its name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    pub revision: Option<String>,
    /// `auto`, `exact`, `bf16`, `int8` or `int4`.
    pub weights: Option<String>,
    /// `amxbf16`, `amx`, `avx512bf16`, `avx512`, `avx2`, `neonbf16`, `i8mm`, `neon` or `portable`.
    pub isa: Option<String>,
    pub threads: Option<NonZero<u16>>,
    pub pin_threads: Option<bool>,
    /// `auto`, `cpu` or `cuda`.
    pub device: Option<String>,
    pub tensor_parallel: Option<NonZero<u8>>,
    /// In tokens.
    pub context: Option<NonZero<usize>>,
    /// In bytes.
    pub kv_cache: Option<usize>,
    /// `f16`, `int16` or `int8`.
    pub kv: Option<String>,
    pub max_batch: Option<NonZero<u16>>,
    pub max_queue: Option<usize>,
    pub step_timeout: Option<Duration>,
    pub prefix_cache: Option<bool>,
    /// `auto`, `lookup`, `mtp`, `self`, `off` or a draft model. [`compile`] adds the draft copy that `self` needs.
    pub speculate: Option<String>,
    /// Whether [`compile`] calibrates `int4`, which takes minutes.
    pub calibrate: Option<bool>,
    /// A Jinja file, in place of the model's own.
    pub chat_template: Option<PathBuf>,
    /// A model whose tokenizer and chat template a remote endpoint is lent.
    pub tokenizer: Option<String>,
    /// Each LoRA adapter's name, and its folder, hub id, archive or prefix in S3.
    pub adapters: Vec<(String, String)>,
    /// In bytes.
    pub adapter_memory: Option<usize>,
    /// The most pictures in a request. With 0, a model's vision tower is not loaded.
    pub max_images: Option<usize>,
    pub remote: RemoteOptions,
    /// What another server's settings say of `tensor_parallel`.
    most_shards: Option<NonZero<usize>>,
}

/// Why a model could not be opened, in one line that names the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct OpenError(AnyError);

type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// Loads a hub id, a folder, a `.gguf`, `.tar.gz` or `.mar` file or `s3://bucket/prefix`, downloading what the cache
/// lacks. For `http(s)://...`, `sagemaker://name` and `bedrock://model` it makes a client.
///
/// This blocks, so call it outside async code. Requests to the model need a Tokio runtime.
pub fn open(target: &str, options: &Options) -> Result<Arc<dyn Generate>, OpenError> {
    open_package(
        &Package::open(Some(target), &[], &HubSettings::from_env()).map_err(|error| OpenError(error.into()))?,
        options,
    )
}

/// `tailrace serve` reads more of a package than the model needs.
fn open_package(package: &Package, options: &Options) -> Result<Arc<dyn Generate>, OpenError> {
    let options = &options.clone().or_from(package);
    if Client::is_remote(&package.model) { connect(&package.model, options) } else { load(&package.model, options) }
        .map_err(OpenError)
}

fn connect(target: &str, options: &Options) -> Result<Arc<dyn Generate>, AnyError> {
    if !options.adapters.is_empty() {
        return Err(
            "--adapter is for a model in this process; a remote endpoint's adapters are named in requests".into()
        );
    }
    let client = Client::new(target, options.remote.clone())?;
    let Some(tokenizer) = &options.tokenizer else {
        return if options.chat_template.is_some() {
            Err("for a remote endpoint, --chat-template needs --tokenizer".into())
        } else {
            Ok(Arc::new(client))
        };
    };
    let tokenizer = tokenizer.strip_suffix("tokenizer.json").map_or(tokenizer.clone(), |folder| format!("{folder}."));
    let files =
        tailrace_fetch::open(&tokenizer, options.revision.as_deref(), &HubSettings::from_env())?.text_files()?;
    let lays_out_chats = !client.takes_messages() || options.chat_template.is_some();
    Ok(Arc::new(Templated::new(read_text_files(files, options)?, Box::new(client), lays_out_chats)))
}

fn load(model: &str, options: &Options) -> Result<Arc<dyn Generate>, AnyError> {
    // Mistyped settings are refused before anything is fetched.
    options.resolve()?;
    Device::parse(options.device.as_deref())?;
    let (stored, files) = locate(model, options.revision.as_deref())?;
    // Adapters are fetched first, so that a mistyped one is found before the model is loaded.
    let in_adapter = |name: &str, error: &dyn std::fmt::Display| format!("the adapter `{name}`: {error}");
    let mut adapters = Vec::new();
    for (name, place) in &options.adapters {
        let folder = tailrace_fetch::adapter_folder(place, &HubSettings::from_env());
        adapters.push((name, folder.map_err(|error| in_adapter(name, &error))?));
    }
    let engine = start(model, &stored, files, options)?;
    for (name, folder) in adapters {
        engine.add_adapter(name, &folder).map_err(|error| in_adapter(name, &error))?;
    }
    Ok(Arc::new(engine))
}

fn start(id: &str, stored: &Model, files: TextFiles, options: &Options) -> Result<Engine, AnyError> {
    let (for_model, for_engine) = options.resolve()?;
    let device = Device::parse(options.device.as_deref())?;
    let own_adapter = stored.adapter_folder()?;
    let parts = |Loaded { model, vision, adapter_loader, memory, .. }| Parts {
        backend: model,
        vision: vision.map(|it| (it.vision, it.encoder)),
        adapter_loader: Some(adapter_loader),
        own_adapter,
        memory: Some(MemoryUse { model_bytes: memory.model_bytes, cache_bytes: memory.cache_bytes }),
    };
    if let Some(pooler) = stored.pooler() {
        let loaded = device.load(stored, None, &for_model)?;
        return Engine::start_pooler(id, &files, pooler.clone(), parts(loaded), &for_engine);
    }
    let text = read_text_files(files, options)?;
    let speculate = Speculate::parse(options.speculate.as_deref());
    let draft = if let Speculate::Model(draft) = speculate { Some(locate_draft(draft, &text)?) } else { None };
    let mut loaded = device.load(stored, draft.as_ref(), &for_model)?;
    let speculation = match (loaded.draft.take(), speculate) {
        (Some(draft), _) => Speculation::Draft(draft),
        (None, Speculate::Off) => Speculation::Off,
        (None, _) => Speculation::Builtin,
    };
    Engine::start(id, text, parts(loaded), speculation, &for_engine)
}

fn read_text_files(mut files: TextFiles, options: &Options) -> Result<Text, AnyError> {
    if let Some(path) = &options.chat_template {
        (files.chat_template, files.tool_template) = (Some(read_text(path)?), None);
    }
    let text = Text::new(files)?;
    match options.chat_template.as_ref().zip(text.template_error()) {
        Some((path, error)) => Err(format!("{}: {error}", path.display()).into()),
        None => Ok(text),
    }
}

/// Packs a model's weights into `folder`, which [`open`] then maps as it is. Returns their size in bytes.
///
/// `progress` is told the work done and expected. That is the bytes written, unless it calibrates `int4`.
pub fn compile(
    model: &str,
    folder: &Path,
    options: &Options,
    mut progress: impl FnMut(usize, usize),
) -> Result<usize, OpenError> {
    let mut compile = || {
        let package = Package::open(Some(model), &[], &HubSettings::from_env())?;
        let options = options.clone().or_from(&package);
        let (mut for_model, _) = options.resolve()?;
        let (stored, files) = locate(&package.model, options.revision.as_deref())?;
        let text = stored.pooler().is_none().then(|| Text::new(files)).transpose()?;
        let is_calibrated = for_model.precision == Some(Precision::Int4) && options.calibrate.unwrap_or(true);
        for_model.calibration = text.as_ref().filter(|_| is_calibrated).map(calibration).transpose()?;
        Ok(stored.compile(folder, &for_model, &mut progress)?)
    };
    compile().map_err(OpenError)
}

/// Loads a model on the CPU, and traces two of its steps, for `tailrace trace`.
#[doc(hidden)]
pub fn trace(model: &str, options: &Options, prompt_tokens: usize, rounds: usize) -> Result<StepTraces, OpenError> {
    let trace = || {
        let (for_model, _) = options.resolve()?;
        let stored = Model::open(tailrace_fetch::open(model, options.revision.as_deref(), &HubSettings::from_env())?)?;
        Ok(tailrace_model::trace_steps(&mut *stored.load(&for_model)?, prompt_tokens, rounds)?)
    };
    trace().map_err(OpenError)
}

/// Reads all but the weights, so that an unusable model is refused before those are fetched.
fn locate(model: &str, revision: Option<&str>) -> Result<(Model, TextFiles), AnyError> {
    let model = Model::open(tailrace_fetch::open(model, revision, &HubSettings::from_env())?)?;
    let files = model.text_files()?;
    Ok((model, files))
}

fn locate_draft(draft: &str, text: &Text) -> Result<Model, AnyError> {
    let (model, files) = locate(draft, None)
        .map_err(|error| format!("--speculate takes auto, lookup, mtp, self, off or a draft model: {error}"))?;
    match model.pooler().is_none() && Text::new(files)?.shares_tokens_with(text) {
        true => Ok(model),
        false => {
            Err(format!("the draft {draft} has another tokenizer; choose a smaller model of the same family").into())
        }
    }
}

impl Options {
    /// Fills what is unset from another server's settings.
    fn or_from(self, package: &Package) -> Self {
        Self {
            revision: self.revision.or(package.revision.clone()),
            weights: self.weights.or(package.weights.map(str::to_owned)),
            context: self.context.or(package.context.and_then(NonZero::new)),
            max_batch: self.max_batch.or(package.max_batch.and_then(|batch| NonZero::new(batch.try_into().ok()?))),
            max_queue: self.max_queue.or(package.max_queue),
            prefix_cache: self.prefix_cache.or(package.prefix_cache),
            adapters: if self.adapters.is_empty() { package.adapters.clone() } else { self.adapters },
            most_shards: package.tensor_parallel.and_then(NonZero::new),
            ..self
        }
    }

    fn resolve(&self) -> Result<(tailrace_model::Options, tailrace_engine::Options), tailrace_model::Error> {
        let (mut model, mut engine) = (tailrace_model::Options::default(), tailrace_engine::Options::default());
        model.precision = self.weights.as_deref().map(str::parse).transpose()?;
        model.isa = self.isa.as_deref().map(str::parse).transpose()?;
        model.threads = self.threads.map_or(model.threads, |threads| threads.get().into());
        model.topology = model.topology.filter(|_| self.pin_threads.unwrap_or(true));
        model.max_batch = self.max_batch.map_or(model.max_batch, |batch| batch.get().into());
        model.context = self.context.map(NonZero::get);
        let exactly = self.tensor_parallel.map(|shards| Shards::Exactly(shards.into()));
        model.shards = exactly.or(self.most_shards.map(Shards::AtMost)).unwrap_or(model.shards);
        model.kv_cache_bytes = self.kv_cache;
        model.kv_type = self.kv.as_deref().map(str::parse).transpose().map_err(tailrace_model::Error::Settings)?;
        model.drafting = Speculate::parse(self.speculate.as_deref()).drafting();
        model.no_vision = (self.max_images == Some(0)).then(|| "--max-images is 0".to_owned());
        engine.adapter_memory = self.adapter_memory.unwrap_or(engine.adapter_memory);
        engine.max_images = self.max_images.unwrap_or(engine.max_images);
        engine.max_queue = self.max_queue.unwrap_or(engine.max_queue);
        engine.prefix_cache = self.prefix_cache.unwrap_or(engine.prefix_cache);
        engine.step_timeout = self.step_timeout;
        engine.step_lock = STEP_LOCK.clone();
        Ok((model, engine))
    }
}
