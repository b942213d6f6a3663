//! The commands. Answers go to standard output; everything else goes to standard error.

mod answer;
mod chat;
pub mod compile;
pub mod decode;
mod model_args;
mod remote_args;
pub mod run;
pub mod serve;
mod size;
mod targets;

use std::fmt::Display;
use std::io::{self, Write};

/// Like `eprintln!`, except that a closed standard error is no reason to panic.
pub fn note(message: impl Display) {
    _ = writeln!(io::stderr(), "{message}");
}
