//! A machine with emulated GPUs, and ways to compare them with the CPU.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::Command;

use tailrace_backend::Backend;
use tailrace_gpu::{Gpus, Search};
use tailrace_model::{Error, Isa, Loaded, Options, Precision, Shards};
use tempfile::TempDir;

use crate::support::{Logits, assert_as_accurate, largest_difference, load, open, run, tokens};

/// The CPU and the GPU are each within 0.01 of transformers.
pub const TOLERANCE: f32 = 0.02;
/// This is enough for what a GPU holds back, and a tiny model.
pub const AMPLE_MIB: usize = 1600;

pub struct Machine {
    pub gpus: Gpus,
    folder: TempDir,
}

/// Makes a folder of stand-ins for NVIDIA's libraries, with a GPU of each size.
pub fn install(mebibytes: &[usize]) -> TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/emulator/install"));
    install.arg(folder.path()).arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator"));
    assert!(install.args(mebibytes.iter().map(usize::to_string)).status().unwrap().success());
    folder
}

pub fn search(folder: &Path) -> Search {
    Search { named: vec![folder.to_owned()], ..Search::default() }
}

impl Machine {
    pub fn new(mebibytes: &[usize]) -> Self {
        Self::with(mebibytes, &[])
    }

    /// `files` tell the emulator how to behave.
    pub fn with(mebibytes: &[usize], files: &[(&str, &str)]) -> Self {
        let folder = install(mebibytes);
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Self { gpus: Gpus::find(search(folder.path()), Some(folder.path().join("cache"))).unwrap(), folder }
    }

    /// Finds the GPUs as a new process would.
    pub fn find(&self, has_cache: bool) -> Gpus {
        Gpus::find(search(self.folder.path()), has_cache.then(|| self.file("cache"))).unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns what the emulator reports of some work, line by line.
    pub fn report(&self, work: impl FnOnce()) -> Vec<String> {
        fs::write(self.file("report"), "").unwrap();
        work();
        let report = fs::read_to_string(self.file("report")).unwrap();
        fs::remove_file(self.file("report")).unwrap();
        report.lines().map(str::to_owned).collect()
    }

    pub fn load_all(&self, model: &Path, options: Options) -> Result<Loaded, Error> {
        open(model)?.load_on(&self.gpus, None, &options)
    }

    pub fn load(&self, model: &Path, options: Options) -> Result<Box<dyn Backend>, Error> {
        Ok(self.load_all(model, Options { context: Some(300), ..options })?.model)
    }

    #[track_caller]
    pub fn assert_like_cpu(&self, model: &Path, shards: usize, precision: Precision) {
        assert_like_cpu(&mut *self.load(model, options(shards, precision)).unwrap(), model, precision);
    }
}

pub fn options(shards: usize, precision: Precision) -> Options {
    Options {
        shards: Shards::Exactly(NonZero::new(shards).unwrap()),
        precision: Some(precision),
        isa: Some(Isa::PORTABLE),
        kv_cache_bytes: Some(16 << 20),
        ..Options::default()
    }
}

pub fn exact() -> Options {
    options(1, Precision::Exact)
}

/// Long prompts, short ones, and then steps of a token each, which recur and so become graphs.
pub fn logits(backend: &mut dyn Backend) -> Logits {
    let tokens = tokens();
    let mut chunks = [66, 20, 9, 3].into_iter();
    run(backend, &[&tokens[..80], &tokens[100..126]], || chunks.next().unwrap_or(1)).concat()
}

#[track_caller]
pub fn assert_like_cpu(backend: &mut dyn Backend, model: &Path, precision: Precision) {
    let on_cpu = |precision| logits(&mut *load(model, options(1, precision)).unwrap());
    let on_gpus = logits(backend);
    if precision != Precision::Exact {
        return assert_as_accurate(&on_gpus, &on_cpu(precision), &on_cpu(Precision::Exact));
    }
    let large = large_differences(&on_gpus, &on_cpu(precision));
    // At one position of these, two experts tie to within rounding, and the devices take one each.
    let has_tie = model.ends_with("qwen3_moe") || model.ends_with("glm4_moe_lite");
    assert!(large.len() <= usize::from(has_tie), "{model:?}: {large:?}");
}

/// The rows that differ by the tolerance or more, and by how much.
pub fn large_differences(ours: &Logits, theirs: &Logits) -> Vec<(usize, f32)> {
    assert_eq!(ours.len(), theirs.len());
    let differences =
        ours.iter().zip(theirs).map(|(ours, theirs)| largest_difference(&vec![ours.clone()], &vec![theirs.clone()]));
    differences.enumerate().filter(|(_, difference)| difference.total_cmp(&TOLERANCE).is_ge()).collect()
}
