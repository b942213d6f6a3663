//! Quantised checkpoints in safetensors.
//!
//! The config names the method, and is checked before any weight is fetched. Which layers are quantised, and how, is
//! read from the tensors themselves, so a config's lists of targets and exceptions need no interpreting.

mod config;
mod layer;

pub(crate) use config::Quantization;
pub(crate) use layer::{Layer, names_of_codes};
