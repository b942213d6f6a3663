//! What the targets share. They go in by the same door as a user's files and requests do.

mod folder;
mod model;
mod mutation;

use std::fmt::Display;
use std::sync::LazyLock;

pub use folder::{Described, fixture, folder_with};
pub use model::{load_and_run, options, run};
pub use mutation::mutate_json;
use tailrace_fetch::HubSettings;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
static SHOWS_REFUSALS: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SHOW_REFUSALS").is_some());

/// Offline, so that no input can name anything that would be fetched.
pub fn hub() -> HubSettings {
    HubSettings { offline: true, ..HubSettings::from_env() }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// A refusal is no finding, but a seed that is refused never reaches the code that it was written for.
pub fn allow_refusal<T>(result: Result<T, impl Display>) -> Option<T> {
    if let (Err(error), true) = (&result, *SHOWS_REFUSALS) {
        eprintln!("refused: {error}");
    }
    result.ok()
}
