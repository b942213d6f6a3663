use std::path::PathBuf;

use crate::{BoxFuture, Error};

/// The LoRA adapters that a model's requests can name.
pub trait Adapters: Send + Sync {
    /// Checks an adapter against the model, and gives it its name. A folder that does not exist is
    /// [`NotFound`](crate::ErrorKind::NotFound), and any other fault of the adapter is `Invalid`.
    fn register(&self, adapter: NewAdapter) -> BoxFuture<'_, Result<(), Error>>;

    /// New requests for the name are refused at once. The call ends when the open ones have.
    fn unregister<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<(), Error>>;

    fn contains(&self, name: &str) -> bool;

    /// The adapters, in order of their names.
    fn list(&self) -> Vec<AdapterInfo>;
}

#[derive(Clone, Debug, Default)]
pub struct NewAdapter {
    pub name: String,
    /// A folder on this machine, as PEFT saves one.
    pub folder: PathBuf,
    /// Loads the weights now, and not at their first use.
    pub preload: bool,
    /// Keeps the weights in memory until the adapter is unregistered.
    pub pin: bool,
    /// Takes the place of an adapter of the same name, whose open requests finish on its old weights.
    pub replace: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdapterInfo {
    pub name: String,
    pub folder: PathBuf,
    /// Its weights are in memory.
    pub is_loaded: bool,
}
