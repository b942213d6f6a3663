//! A server's files and batches. Each has an owner, and to anybody else it does not exist.
//!
//! Every change is on disk before it is in memory, and so before a caller hears of it. Times are seconds since 1970.

mod batches;
mod files;
mod folder;
mod job;
mod objects;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use batches::{Lineup, NewBatch, Unfinished};
pub use files::Upload;
pub use objects::{Batch, FileObject};
use serde::{Deserialize, Serialize};
use tailrace_core::{Error, ErrorKind};

use self::folder::{BATCHES, FILES, Folder};
use crate::input::LineLimits;

#[derive(Clone, Copy)]
pub struct StoreLimits {
    /// Of the whole folder.
    pub max_bytes: u64,
    /// For how long a file, or a batch that is over, is kept.
    pub expiry_seconds: u64,
    pub lines: LineLimits,
}

pub struct Store {
    folder: Folder,
    limits: StoreLimits,
    index: Mutex<Index>,
}

/// All objects, by id.
struct Index {
    files: HashMap<String, StoredFile>,
    batches: HashMap<String, StoredBatch>,
    last_serial: u64,
}

#[derive(Clone, Deserialize, Serialize)]
struct StoredFile {
    owner: String,
    /// Objects are numbered in the order in which they were made.
    serial: u64,
    file: FileObject,
}

#[derive(Clone, Deserialize, Serialize)]
struct StoredBatch {
    owner: String,
    serial: u64,
    lineup: Lineup,
    /// For how long its results are kept.
    result_seconds: u64,
    /// It is set when the batch is over.
    kept_until: Option<u64>,
    batch: Batch,
}

impl Store {
    /// Makes the folder if need be. While another process has it, the error is [`ErrorKind::Unavailable`].
    pub fn open(root: &Path, limits: StoreLimits) -> Result<Self, Error> {
        let folder = Folder::open(root, limits.max_bytes)?;
        let mut index = Index { files: folder.read_all(FILES)?, batches: folder.read_all(BATCHES)?, last_serial: 0 };
        let serials = index.files.values().map(|it| it.serial).chain(index.batches.values().map(|it| it.serial));
        index.last_serial = serials.max().unwrap_or(0);
        Ok(Self { folder, limits, index: Mutex::new(index) })
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A caller may ask for less time than the server allows.
    fn lifetime(&self, asked: Option<u64>) -> u64 {
        asked.unwrap_or(u64::MAX).min(self.limits.expiry_seconds)
    }

    /// Deletes what has expired, and any bytes that nothing refers to.
    pub fn sweep(&self, now: u64) -> Result<(), Error> {
        let mut index = self.index();
        let Index { files, batches, .. } = &mut *index;
        for (id, _) in files.extract_if(|_, stored| stored.file.expires_at <= now) {
            self.folder.remove(FILES, &id)?;
        }
        for (id, _) in batches.extract_if(|_, stored| stored.kept_until.is_some_and(|end| end <= now)) {
            self.folder.remove(BATCHES, &id)?;
        }
        let in_use = index.contents_of_unfinished_batches();
        let ids = self.folder.content_ids()?;
        let mut unused = ids.iter().filter(|&id| !index.files.contains_key(id) && !in_use.contains(id));
        unused.try_for_each(|id| self.folder.remove_content(id))
    }
}

impl Index {
    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// A batch goes on reading its input even if that file is deleted or expires.
    fn contents_of_unfinished_batches(&self) -> HashSet<String> {
        let unfinished = self.batches.values().map(|stored| &stored.batch).filter(|batch| !batch.is_over());
        unfinished.flat_map(|batch| batch.result_ids().into_iter().chain([batch.input_file_id.clone()])).collect()
    }
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

fn not_found(kind: &str, id: &str) -> Error {
    let id = String::from_iter(id.chars().take(100));
    Error::new(ErrorKind::NotFound, format!("there is no {kind} `{id}` for this API key, or it has expired"))
}
