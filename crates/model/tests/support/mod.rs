//! The tiny checkpoints that `tests/reference/make.py` writes, and ways to run them.

use std::path::{Path, PathBuf};

use tailrace_checkpoint::{HubSettings, Source};
use tailrace_model::{Backend, Error, Model, Options};

pub fn tiny(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tiny").join(name)
}

pub fn open(folder: &Path) -> Result<Model, Error> {
    Model::open(Source::open(folder.to_str().unwrap(), None, HubSettings::from_env())?)
}

pub fn load(folder: &Path, options: Options) -> Result<Box<dyn Backend>, Error> {
    open(folder)?.load(&Options { kv_cache_bytes: Some(8 << 20), ..options })
}
