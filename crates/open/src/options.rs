//! What a caller may choose about a model, and how that becomes the settings of the model and the engine.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use tailrace_client::Options as RemoteOptions;
use tailrace_engine::StepLock;
use tailrace_model::Shards;
use tailrace_package::Package;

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
    /// `auto`, `lookup`, `mtp`, `self`, `off` or a draft model. [`compile`](crate::compile) adds the draft copy that `self` needs.
    pub speculate: Option<String>,
    /// Whether [`compile`](crate::compile) calibrates `int4`, which takes minutes.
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
    pub(crate) most_shards: Option<NonZero<usize>>,
}

impl Options {
    /// Fills what is unset from another server's settings.
    pub(crate) fn or_from(self, package: &Package) -> Self {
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

    pub(crate) fn resolve(&self) -> Result<(tailrace_model::Options, tailrace_engine::Options), tailrace_model::Error> {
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
