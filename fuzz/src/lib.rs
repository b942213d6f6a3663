//! What the targets that read a model's files share. They go in by the same door as a user's files do.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tailrace_backend::{Batch, Want};
use tailrace_checkpoint::Source;
use tailrace_fetch::HubSettings;
use tailrace_model::{Error, Isa, Model, Options};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// A folder that has these files and no others.
pub fn folder_with(files: &[(&str, &[u8])]) -> PathBuf {
    fs::read_dir(FOLDER.path()).unwrap().for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
    files.iter().for_each(|(name, bytes)| fs::write(FOLDER.path().join(name), bytes).unwrap());
    FOLDER.path().to_owned()
}

/// Offline, so that no input can name anything that would be fetched.
pub fn hub() -> HubSettings {
    HubSettings { offline: true, ..HubSettings::from_env() }
}

/// Whatever loads must also run.
pub fn load_and_run(path: &Path) -> Result<(), Error> {
    let model = Model::open(Source::local(path)?)?;
    _ = model.text_files();
    let options = Options {
        isa: Some(Isa::PORTABLE),
        threads: 1,
        kv_cache_bytes: Some(1 << 20),
        max_batch: 1,
        ..Options::default()
    };
    let mut backend = model.load(&options)?;
    let mut batch = Batch::new(backend.capacity());
    batch.push_with_blocks(0, &[0], [(0, Want::Logits)]);
    Ok(backend.step(&batch, &|_, _, _| ())?)
}
