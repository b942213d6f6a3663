//! From a folder of artifacts to an endpoint that answers, and back to nothing.
//!
//! Artifacts, images, models and configs are all named after their content. So every step may be
//! repeated, and a run that was killed needs no record of how far it came.

mod artifacts;
mod call;
mod deployment;
mod endpoint;
mod hint;
mod image;
mod inherited;
mod listing;
mod order;
mod plan;
mod removal;
mod rollout;
mod scaling;
mod service;
mod upload;

use std::io;
use std::path::{Path, PathBuf};

pub use artifacts::Artifacts;
pub use call::Call;
pub use deployment::{Deployed, Deployment, ModelData};
pub use hint::command_line;
pub use image::{CudaSource, Executable, IN_CONTAINER_VARIABLE, Image};
use indicatif::ProgressBar;
pub use listing::{Fleet, Listed, describe, list};
pub use order::{Container, Order};
pub use removal::{Removed, delete};
pub use scaling::Scaling;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Aws(#[from] tailrace_aws::Error),
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    /// What was asked for cannot work.
    #[error("{0}")]
    Refused(String),
    /// It was tried, and did not work.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    fn io(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.as_ref().to_owned(), cause }
    }
}

/// Whoever waits for the work.
#[derive(Clone, Copy)]
pub struct Watcher {
    pub note: fn(&str),
    /// For the work that is named, of so many bytes.
    pub bar: fn(&str, u64) -> ProgressBar,
}

fn items(list: &serde_json::Value) -> &[serde_json::Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
