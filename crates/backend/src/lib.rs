//! The narrow waist below the engine: all that the engine, a model and a device see of each other.
//!
//! The engine fills a [`Batch`] and calls [`Backend::step`]. It never sees a tensor, and a back end never sees a
//! request. A model implements that step once, in the operations of a [`Device`].

mod adapter;
mod attention;
mod backend;
mod batch;
mod capacity;
mod columns;
mod descriptors;
mod device;
mod draw;
mod error;
mod kv_type;
mod mixture;
mod recurrent;
pub mod scheme;
mod vision;

pub use adapter::{AdapterLoader, AdapterWeights};
pub use attention::{
    AttentionLayer, AttentionMask, AttentionSpec, CacheRoom, Coordinates, Heads, IndexerSpec, MAX_BIASED_DISTANCE,
    QueryScaling,
};
pub use backend::{Backend, Logits, Output, Placement, Sink};
pub use batch::{AttentionSegment, Batch, Segment, StateSave, StateSegment, Want};
pub use capacity::{
    BLOCK_TOKENS, BuiltinDrafter, CacheCapacity, Capacity, DrafterKind, first_visible_block, window_span,
};
pub use columns::{Area, GateFunction, Gating, GroupNorm, Repeat};
pub use descriptors::{Activation, Epilogue, Grouping, Norm, Reduction};
pub use device::Device;
pub use draw::{Adjustment, Draw, Drawn, Filters, LogitEdits};
pub use error::Error;
pub use kv_type::KvType;
pub use mixture::{ExpertScoring, Mixture, RouterLayer};
pub use recurrent::{ConvKind, ConvLayer, ConvSpec, RecurrentSpec, ScanLayer, ScanRule, ScanSpec};
pub use vision::{Encoding, ImageEncoder, ImageRows, Tile};
