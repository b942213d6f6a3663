//! The output processor: the client's end of a request, which turns the engine's updates into events.

mod classify;
mod generate;

pub(crate) use classify::label_events;
pub(crate) use generate::{OutputProcessor, SharedPrompt};
