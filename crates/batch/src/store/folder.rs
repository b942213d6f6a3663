//! The store's folder on disk, and its size.
//!
//! ```text
//! tailrace-batches.json   {"format": 1}; whoever uses the folder holds a lock on it
//! files/ID.json           a file object, with its owner
//! batches/ID.json         a batch object, with its owner
//! contents/ID.jsonl       a file's bytes, or a running batch's results
//! partial/                what is still being written, to be moved into place
//! ```

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind as IoErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailrace_core::{Error, ErrorKind};
use tempfile::NamedTempFile;

use crate::disk_error;

const FORMAT: u32 = 1;
const MARKER_FILE: &str = "tailrace-batches.json";
pub(super) const FILES: &str = "files";
pub(super) const BATCHES: &str = "batches";
const CONTENTS: &str = "contents";
const PARTIAL: &str = "partial";
/// What an object counts as, which is about the most that it takes. So empty files cannot be made without end.
pub(super) const OBJECT_BYTES: u64 = 16 << 10;

#[derive(Deserialize, Serialize)]
struct Marker {
    format: u32,
}

pub(super) struct Folder {
    root: PathBuf,
    max_bytes: u64,
    used_bytes: AtomicU64,
    _lock: File,
}

impl Folder {
    /// Makes it if need be. While another process has it, the error is [`ErrorKind::Unavailable`].
    pub fn open(root: &Path, max_bytes: u64) -> Result<Self, Error> {
        // Prompts and answers are nobody else's to read.
        let make = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(disk_error);
        make(root)?;
        let lock = claim(root)?;
        _ = fs::remove_dir_all(root.join(PARTIAL));
        [FILES, BATCHES, CONTENTS, PARTIAL].into_iter().try_for_each(|name| make(&root.join(name)))?;
        let folder = Self { root: root.to_owned(), max_bytes, used_bytes: AtomicU64::new(0), _lock: lock };
        let objects = folder.ids(FILES, ".json")?.len() + folder.ids(BATCHES, ".json")?.len();
        let contents: u64 = folder.content_ids()?.iter().map(|id| folder.content_bytes(id)).sum();
        folder.used_bytes.store(objects as u64 * OBJECT_BYTES + contents, Ordering::Relaxed);
        Ok(folder)
    }

    fn ids(&self, kind: &str, ending: &str) -> Result<Vec<String>, Error> {
        let names = names_in(&self.root.join(kind)).map_err(disk_error)?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(ending)).map(str::to_owned).collect())
    }

    fn object_path(&self, kind: &str, id: &str) -> PathBuf {
        self.root.join(kind).join(format!("{id}.json"))
    }

    /// Each object of a kind, with its id.
    pub fn read_all<T: DeserializeOwned, C: FromIterator<(String, T)>>(&self, kind: &str) -> Result<C, Error> {
        let read = |id: String| {
            let text = fs::read(self.object_path(kind, &id)).map_err(disk_error)?;
            let damaged =
                |error| Error::new(ErrorKind::Failed, format!("{kind}/{id}.json is damaged ({error}); delete it"));
            let object = serde_json::from_slice(&text).map_err(damaged)?;
            Ok((id, object))
        };
        self.ids(kind, ".json")?.into_iter().map(read).collect()
    }

    pub fn write(&self, kind: &str, id: &str, object: &impl Serialize) -> Result<(), Error> {
        let mut partial = self.partial()?;
        partial.write_all(&serde_json::to_vec(object).map_err(|_| Error::bug())?).map_err(disk_error)?;
        persist(partial, &self.object_path(kind, id))
    }

    pub fn remove(&self, kind: &str, id: &str) -> Result<(), Error> {
        fs::remove_file(self.object_path(kind, id)).map_err(disk_error)?;
        self.give_back(OBJECT_BYTES);
        Ok(())
    }

    pub fn partial(&self) -> Result<NamedTempFile, Error> {
        NamedTempFile::new_in(self.root.join(PARTIAL)).map_err(disk_error)
    }

    pub fn content_ids(&self) -> Result<Vec<String>, Error> {
        self.ids(CONTENTS, ".jsonl")
    }

    pub fn content_path(&self, id: &str) -> PathBuf {
        self.root.join(CONTENTS).join(format!("{id}.jsonl"))
    }

    fn content_bytes(&self, id: &str) -> u64 {
        self.content_path(id).metadata().map_or(0, |file| file.len())
    }

    pub fn remove_content(&self, id: &str) -> Result<(), Error> {
        let bytes = self.content_bytes(id);
        fs::remove_file(self.content_path(id)).map_err(disk_error)?;
        self.give_back(bytes);
        Ok(())
    }

    /// Counts bytes that a caller sends. They leave a quarter of the folder free, so that no upload can make another
    /// caller's batch fail at once.
    pub fn take(&self, bytes: u64) -> Result<(), Error> {
        self.take_up_to(self.max_bytes - self.max_bytes / 4, bytes)
    }

    pub fn take_for_results(&self, bytes: u64) -> Result<(), Error> {
        self.take_up_to(self.max_bytes, bytes)
    }

    /// Past the `limit`, the error is [`ErrorKind::TooLarge`].
    fn take_up_to(&self, limit: u64, bytes: u64) -> Result<(), Error> {
        let within_limit = |used: u64| used.checked_add(bytes).filter(|&total| total <= limit);
        self.used_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, within_limit).map(drop).map_err(|_| {
            let message =
                format!("files and batches may take {limit} bytes; delete some files, or raise --batch-dir-size");
            Error::new(ErrorKind::TooLarge, message)
        })
    }

    /// Counts bytes that must be written whatever the limit.
    pub fn take_anyway(&self, bytes: u64) {
        self.used_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn give_back(&self, bytes: u64) {
        _ = self.used_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |used| Some(used.saturating_sub(bytes)));
    }
}

/// Moves a whole file into place, so that it outlives a power cut and nobody sees half of it.
pub(super) fn persist(partial: NamedTempFile, path: &Path) -> Result<(), Error> {
    let persist = || {
        partial.as_file().sync_data()?;
        partial.persist(path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    persist().map_err(disk_error)
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Locks the marker, and checks or writes its format. Old files are deleted here, so another's folder is refused.
fn claim(root: &Path) -> Result<File, Error> {
    let path = root.join(MARKER_FILE);
    let mut marker = match File::options().read(true).append(true).open(&path) {
        Err(error) if error.kind() == IoErrorKind::NotFound => {
            // A fresh volume has this folder.
            if names_in(root).map_err(disk_error)?.iter().any(|name| name != "lost+found" && name != MARKER_FILE) {
                return Err(Error::invalid("the folder has other files; give --batch-dir an empty one"));
            }
            File::options().create(true).read(true).append(true).open(&path)
        }
        opened => opened,
    }
    .map_err(disk_error)?;
    marker.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::new(
            ErrorKind::Unavailable,
            "another server has the folder of batches; give each its own --batch-dir",
        ),
        TryLockError::Error(error) => disk_error(error),
    })?;

    let mut text = String::new();
    marker.read_to_string(&mut text).map_err(disk_error)?;
    if text.is_empty() {
        text = serde_json::json!(Marker { format: FORMAT }).to_string();
        marker.write_all(text.as_bytes()).and_then(|()| marker.sync_data()).map_err(disk_error)?;
    }
    match serde_json::from_str(&text) {
        Ok(Marker { format: FORMAT }) => Ok(marker),
        Ok(Marker { format }) => Err(Error::invalid(format!(
            "the folder has format {format}, and this release reads {FORMAT}; upgrade, or give another --batch-dir"
        ))),
        Err(error) => Err(Error::invalid(format!("{MARKER_FILE} is damaged: {error}"))),
    }
}
