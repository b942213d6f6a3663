//! Fetches and reads a model: its [`ModelSpec`], its tokenizer's files and its named tensors.

mod config;
mod family;
mod hub;
mod source;
mod spec;
mod tensors;
mod text;

use std::path::PathBuf;

pub use hub::HubSettings;
pub use source::Source;
pub use spec::{ModelSpec, TensorNames};
pub use tensors::{Dtype, Tensor, Tensors};
pub use text::TextFiles;

use config::Config;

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
    #[error("{0}")]
    Hub(String),
}

impl Error {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    fn bad_file(path: impl Into<PathBuf>, problem: impl Into<String>) -> Self {
        Self::BadFile { path: path.into(), problem: problem.into() }
    }
}
