//! A `config.json` from GGUF metadata.

mod families;
mod translation;

use serde_json::Value;

use self::families::ARCHITECTURES;
use self::translation::Translation;
use super::tensors::StoredTensors;
use crate::{Config, Error};

pub(super) fn refuse_unsupported(metadata: &Config) -> Result<(), Error> {
    Ok(metadata.choice("general.architecture", &ARCHITECTURES).map(drop)?)
}

pub(super) fn config(metadata: &Config, tensors: &StoredTensors) -> Result<Value, Error> {
    let architecture = metadata.choice("general.architecture", &ARCHITECTURES)?;
    let (model_type, family) = architecture.ok_or_else(|| metadata.error("`general.architecture` is missing"))?;
    let mut translation = Translation::begin(metadata, tensors, model_type)?;
    family(&mut translation)?;
    translation.finish()
}
