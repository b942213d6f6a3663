//! The narrow waist below the engine: all that the engine, a model and a device see of each other.
//!
//! The engine fills a [`Batch`] and calls [`Backend::step`]. It never sees a tensor, and a back end never sees a request.
//! A model implements that step once, in the operations of a [`Device`].

mod backend;
mod batch;
mod capacity;
mod descriptors;
mod device;
pub mod scheme;

pub use backend::{Backend, Error, Logits, Output, Placement, Sink};
pub use batch::{AttentionSegment, Batch, Segment, StateSave, StateSegment, Want};
pub use capacity::{BLOCK_TOKENS, CacheCapacity, Capacity, first_visible_block, window_span};
pub use descriptors::{
    Activation, AttentionLayer, AttentionMask, AttentionSpec, CacheRoom, ConvLayer, ConvSpec, Epilogue, Heads, Mixture,
    Norm,
};
pub use device::{Device, OptionalOp};
