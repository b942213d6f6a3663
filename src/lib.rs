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

pub use tailrace_client::{Dialect, Options as RemoteOptions};
pub use tailrace_core::{
    AdapterInfo, Adapters, Answer, BoxFuture, Candidate, ChatOptions, ClassifyOptions, Constraint, EmbedOptions, End,
    Error, ErrorKind, Event, EventStream, FinishReason, Generate, Image, ImageSource, Implied, Label, MemoryUse,
    Message, ModelInfo, NewAdapter, NextTurn, Piece, Prompt, PromptToken, Request, Sampling, ScoreFunction, Side,
    Start, Stats, StepTotals, Task, Token, TokenSpan, ToolCall, ToolChoice, Truncation, Usage,
};
pub use tailrace_open::{OpenError, Options, compile, open};
