//! The narrow waist of Tailrace: one [`Request`] in, a stream of [`Event`]s out.
//!
//! Servers, clients and the command line hold a [`Generate`] and do not know what is behind it.

mod adapters;
mod classify;
mod error;
mod event;
mod image;
mod request;
mod sampling;
mod stop;
mod task;
mod utf8;

pub use adapters::{AdapterInfo, Adapters, NewAdapter};
pub use classify::{ClassifyOptions, ScoreFunction, Side, Truncation};
pub use error::{Error, ErrorKind};
pub use event::{Answer, Candidate, End, Event, FinishReason, Label, Piece, Start, Token, ToolCall, Usage};
pub use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
pub use image::{Image, ImageSource, MAX_IMAGE_BYTES};
pub use request::{
    ChatOptions, Constraint, Function, Implied, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS, Message, NextTurn, Prompt, Request,
    ToolChoice,
};
pub use sampling::Sampling;
pub use stop::StopFilter;
pub use task::{EmbedOptions, Task};
pub use utf8::settled_len;

/// A `Start`, any number of `Piece`s and an `End`; an error cuts it short. Dropping it cancels the work.
pub type EventStream = BoxStream<'static, Result<Event, Error>>;

/// Something that generates, classifies, embeds or reranks text.
pub trait Generate: Send + Sync {
    /// Checks and admits a request. A request that can never succeed fails here, before any event.
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, Error>>;

    /// Admits all of one caller's requests, or none. A model in this process takes them as one request: they share one
    /// turn in its queue, and neighbours that differ only in their seeds have their prompt read once. Texts to
    /// classify, embed or rerank take one place in the queue together, however many there are. All must name
    /// the same adapter.
    fn generate_all(&self, requests: Vec<Request>) -> BoxFuture<'_, Result<Vec<EventStream>, Error>> {
        /// A remote endpoint is not sent more than this at once.
        const AT_ONCE: usize = 128;
        let admissions = Vec::from_iter(requests.into_iter().map(|request| self.generate(request)));
        Box::pin(stream::iter(admissions).buffered(AT_ONCE).try_collect())
    }

    fn model(&self) -> &ModelInfo;

    /// The present load, or why no request can be served. It never waits for work in progress.
    fn health(&self) -> Result<Stats, Error>;

    /// The tokens that `text` has as a prompt.
    fn tokenize(&self, _text: String) -> BoxFuture<'_, Result<Vec<TokenSpan>, Error>> {
        Box::pin(async { Err(no_tokenizer()) })
    }

    /// The tokens that the model would read for a request, its chat template included. They need not fit the context.
    fn prompt_tokens(&self, _request: Request) -> BoxFuture<'_, Result<Vec<PromptToken>, Error>> {
        Box::pin(async { Err(no_tokenizer()) })
    }

    /// The text of these tokens, special ones included.
    fn detokenize(&self, _ids: Vec<u32>) -> BoxFuture<'_, Result<String, Error>> {
        Box::pin(async { Err(no_tokenizer()) })
    }

    /// `None` for a remote endpoint, which is sent [`Request::adapter`] and judges it itself.
    fn adapters(&self) -> Option<&dyn Adapters> {
        None
    }
}

fn no_tokenizer() -> Error {
    Error::invalid("there is no tokenizer here; start the server with --tokenizer")
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PromptToken {
    pub id: u32,
    /// The token as its vocabulary spells it, such as `Ġthe`.
    pub spelling: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenSpan {
    pub id: u32,
    /// Its bytes in the text. A token that the tokenizer added has none.
    pub bytes: std::ops::Range<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct ModelInfo {
    pub id: String,
    /// The most tokens that a prompt and its answer may have together, if that is known.
    pub context: Option<usize>,
    /// The most requests that it takes at once, running or waiting, if that is known.
    pub max_requests: Option<usize>,
    /// How many of those run at once.
    pub max_batch: Option<usize>,
    pub has_chat_template: bool,
    /// It answers with [`Label`]s, and its text is the likeliest one.
    pub is_classifier: bool,
    /// It is a classifier with one score, and so takes [`Task::Rerank`].
    pub is_reranker: bool,
    /// The length of its vectors, if it takes [`Task::Embed`]. It then takes nothing else.
    pub embedding_size: Option<usize>,
    pub reads_images: bool,
    /// What it runs on, for people to read.
    pub device: String,
    pub is_on_gpu: bool,
    /// The devices that it is split over, if that is known.
    pub tensor_parallel: Option<usize>,
    /// `None` for a remote endpoint.
    pub memory: Option<MemoryUse>,
}

impl ModelInfo {
    /// `cpu` or `cuda`, as `--device` names them. `None` for a remote endpoint.
    pub fn device_type(&self) -> Option<&'static str> {
        self.tensor_parallel.map(|_| if self.is_on_gpu { "cuda" } else { "cpu" })
    }
}

/// What a model takes, over all of its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    /// With the buffers of a step.
    pub model_bytes: usize,
    /// The KV cache and the recurrent states. A CPU takes this memory only as it is used.
    pub cache_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Neither this nor `waiting` counts background requests.
    pub running: usize,
    pub waiting: usize,
    /// The background requests that run or wait.
    pub background: usize,
    /// How often a sequence has lost its room to others.
    pub preemptions: usize,
    /// KV blocks and recurrent states that running requests hold.
    pub kv_blocks_used: usize,
    pub kv_blocks_total: usize,
    pub steps: StepTotals,
}

/// The steps that a model in this process has run since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepTotals {
    pub count: usize,
    pub time: std::time::Duration,
    /// The part of `time` outside the model's forward pass and its sampling: scheduling, drafting and bookkeeping.
    pub serial_time: std::time::Duration,
    /// The kinds of steps that a GPU could not record as a CUDA graph, and so launches kernel by kernel.
    pub failed_graph_captures: usize,
}
