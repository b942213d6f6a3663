//! Fetches and reads a model: its [`ModelSpec`], its tokenizer's files and its named tensors.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod archive;
mod config;
mod family;
mod fetching;
mod generation;
mod gguf;
#[cfg(feature = "fetch")]
mod hub;
#[cfg(not(feature = "fetch"))]
mod local_only;
#[cfg(feature = "fetch")]
mod mirror;
mod names;
mod package;
mod source;
mod spec;
mod tensors;
mod text;
mod tokenizer;

use std::path::PathBuf;

pub use archive::extract_tar_gz;
pub use config::read_text;
pub use fetching::progress_bar;
pub use generation::{GenerationDefaults, SamplingDefaults};
pub use hub::HubSettings;
pub use names::{MlpNames, Qkv, TensorNames, unzipped};
pub use package::Package;
pub use source::{Source, stem_of_model_file};
pub use spec::{
    Activation, Biases, Classifier, LayerSpec, Mixture, ModelSpec, NormKind, Residual, Rope, Scoring, Window,
};
pub use tensors::blocks::{Block, Quant};
pub use tensors::{Dtype, Tensor, Tensors};
pub use text::{EncodingSettings, TextFiles};

use config::Config;
#[cfg(not(feature = "fetch"))]
use local_only::{self as hub, self as mirror};

/// Where SageMaker puts a model's artifacts.
pub const CONTAINER_MODEL: &str = "/opt/ml/model";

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
    /// One that was meant for another server, and cannot be honoured.
    #[error("{0}")]
    Setting(String),
}

impl Error {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    fn bad_file(path: impl Into<PathBuf>, problem: impl Into<String>) -> Self {
        Self::BadFile { path: path.into(), problem: problem.into() }
    }
}
