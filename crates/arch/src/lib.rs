//! Architectures as data. A family is a short function from `config.json` to a [`ModelSpec`], and adds no forward pass.
//!
//! This crate reads no file and knows no kernel.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod builder;
mod config;
mod family;
mod limits;
mod ops;
mod rope;
mod spec;
mod weights;

pub use config::{Config, Error};
pub use family::{classifies, refuse_unsupported, spec};
pub use rope::Rope;
pub use spec::{
    Attention, Block, Branch, CacheLayer, CacheSpec, Classifier, Head, Input, Mlp, ModelSpec, Moe, Norm, Op,
    PagedCache, QkNorm, Scoring, ShortConv, Task,
};
pub use weights::{
    FusedExperts, IdleKeyBias, MatrixSpec, Part, Role, RowOrder, Sharding, VectorSpec, WeightId, WeightSpec,
};
