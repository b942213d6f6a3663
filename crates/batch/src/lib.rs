//! Answers a file of requests, as OpenAI's Batch API does, with no line lost or answered twice.
//!
//! ```text
//! Input -> Lines -> runner -> Answerer -> Records -> Journal
//! ```
//!
//! The journal of results is the only record of progress: a line is done if its id is there. So there is nothing to
//! keep in step with it, and a process may die at any moment. [`Offline`] is one such run, for the command line.
//! [`Store`] is a server's folder of files and batches.

mod input;
mod journal;
mod offline;
mod record;
mod runner;
mod store;

pub use input::{LineLimits, LineRequest};
pub use offline::Offline;
pub use record::{Response, Tally};
pub use runner::Answerer;
pub use store::{Batch, FileObject, Lineup, NewBatch, Store, StoreLimits, Unfinished, Upload};
use tailrace_core::{Error, ErrorKind};

/// The cause alone. A server's caller is not to learn its paths, and the command line adds them.
fn disk_error(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Failed, error.to_string())
}
