//! The settings of each op, as `config.json` gives them. A family adjusts their fields, and builds them for each layer.

mod attention;
mod mlp;
mod moe;
mod short_conv;

pub(crate) use attention::{AttentionConfig, QkNormNames, QkvNames};
pub(crate) use mlp::{MlpConfig, MlpNames};
pub(crate) use moe::MoeConfig;
pub(crate) use short_conv::ShortConvConfig;
