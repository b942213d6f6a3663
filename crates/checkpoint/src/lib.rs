//! The formats of a model's files: its tensors, its tokenizer and its settings.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod adapter;
mod files;
mod generation;
mod gguf;
mod outline;
mod pipeline;
mod quantization;
mod read;
mod source;
mod store;
mod tensors;
mod text;
mod tokenizer;

use std::path::PathBuf;

pub use adapter::{Adapter, LoraLayer};
pub use files::Files;
pub use generation::{GenerationDefaults, SamplingDefaults};
pub use gguf::refuse_unsupported_gguf;
pub use outline::{describing_ranges, has_header};
pub use pipeline::Prompts;
pub use read::{indented_with_spaces, read_text};
pub use source::Source;
pub use store::{ADAPTER_FILE, Folder, Store, has_ending, holds_model, stays_inside};
use tailrace_arch::Config;
pub use tensors::{Dtype, Tensor, Tensors};
pub use text::{EncodingSettings, TextFiles};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    /// A file that is there, and cannot be used.
    #[error("{}: {problem}", path.display())]
    BadFile { path: PathBuf, problem: String },
    /// Something that the model needs is not there.
    #[error("{0}")]
    Missing(String),
    /// The hub or S3 did not give a file.
    #[error("{0}")]
    Fetch(String),
    /// A setting cannot be honoured.
    #[error("{0}")]
    Setting(String),
}

impl Error {
    pub fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    pub fn bad_file(path: impl Into<PathBuf>, problem: impl Into<String>) -> Self {
        Self::BadFile { path: path.into(), problem: problem.into() }
    }
}

impl From<tailrace_arch::Error> for Error {
    fn from(error: tailrace_arch::Error) -> Self {
        Self::BadFile { path: error.path, problem: error.problem }
    }
}
