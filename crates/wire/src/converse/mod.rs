//! Bedrock's `Converse` and `ConverseStream`, in both directions.

mod client;
mod read;
pub(crate) mod shapes;
mod write;

pub(crate) use client::write_request;
pub(crate) use read::{FIELDS, read};
