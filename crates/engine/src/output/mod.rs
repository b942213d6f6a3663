//! The output processor: the client's end of a request, which turns the engine's updates into events.

mod generate;
mod pool;
mod remote;

pub(crate) use generate::{OutputProcessor, SharedPrompt};
pub(crate) use pool::pooled_events;
pub(crate) use remote::parsed;
