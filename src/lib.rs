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

use std::num::NonZero;
use std::sync::Arc;

use tailrace_checkpoint::{HubSettings, Source};
pub use tailrace_core::*;
use tailrace_engine::{Engine, Text};

/// How to load a model. Whatever is `None` gets the default of the flag with its name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    pub revision: Option<String>,
    /// `avx512`, `avx2` or `portable`.
    pub isa: Option<String>,
    pub threads: Option<NonZero<u16>>,
    /// In tokens.
    pub context: Option<NonZero<usize>>,
    /// In bytes.
    pub kv_cache: Option<usize>,
    pub max_batch: Option<NonZero<u16>>,
    pub max_queue: Option<usize>,
    pub prefix_cache: Option<bool>,
}

/// Why a model could not be opened, in one line that names the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct OpenError(Box<dyn std::error::Error + Send + Sync>);

/// Loads a hub id or a folder, downloading what the cache lacks.
///
/// This blocks, so call it outside async code. Requests to the model need a Tokio runtime.
pub fn open(model: &str, options: &Options) -> Result<Arc<dyn Generate>, OpenError> {
    let load = || {
        let (for_model, for_engine) = options.resolve()?;
        let source = Source::open(model, options.revision.as_deref(), HubSettings::from_env())?;
        let (spec, text) = (source.spec()?, Text::new(source.text_files()?)?);
        let backend = tailrace_model::load(&spec, &source.tensors()?, &for_model)?;
        Ok(Arc::new(Engine::start(model, text, backend, &for_engine)?) as Arc<dyn Generate>)
    };
    load().map_err(OpenError)
}

impl Options {
    fn resolve(&self) -> Result<(tailrace_model::Options, tailrace_engine::Options), tailrace_model::Error> {
        let (mut model, mut engine) = (tailrace_model::Options::default(), tailrace_engine::Options::default());
        model.isa = self.isa.as_deref().map_or(Ok(model.isa), str::parse)?;
        model.threads = self.threads.map_or(model.threads, |threads| threads.get().into());
        model.max_batch = self.max_batch.map_or(model.max_batch, |batch| batch.get().into());
        model.context = self.context.map(NonZero::get);
        model.kv_cache_bytes = self.kv_cache;
        engine.max_queue = self.max_queue.unwrap_or(engine.max_queue);
        engine.prefix_cache = self.prefix_cache.unwrap_or(engine.prefix_cache);
        Ok((model, engine))
    }
}
