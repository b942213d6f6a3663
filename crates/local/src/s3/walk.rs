//! A bucket's objects in the order of their keys. A folder is read only when its turn comes.

use std::fs;
use std::path::PathBuf;

use super::stored::{Stored, part_of};

pub(super) struct Walk {
    prefix: String,
    /// The next is last.
    pending: Vec<Entry>,
}

struct Entry {
    /// A folder's is what the keys in it start with.
    key: String,
    path: PathBuf,
    is_folder: bool,
}

impl Walk {
    pub fn new(bucket: PathBuf, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), pending: vec![Entry { key: String::new(), path: bucket, is_folder: true }] }
    }

    /// Leaves behind for good all that is not past `after`.
    pub fn first_after(&mut self, after: &str) -> Option<Stored> {
        while let Some(entry) = self.pending.pop() {
            let is_past = entry.key.as_str() > after;
            if entry.is_folder {
                if is_past || after.starts_with(&entry.key) {
                    self.enter(&entry);
                }
            } else if is_past
                && let Ok(about) = fs::metadata(&entry.path)
                && about.is_file()
            {
                let stored = Stored::new(entry.key.clone(), &about);
                self.pending.push(entry);
                return Some(stored);
            }
        }
        None
    }

    /// Leaves behind the next keys, for as long as they start with `common`.
    pub fn pass(&mut self, common: &str) {
        while self.pending.pop_if(|entry| entry.key.starts_with(common)).is_some() {}
    }

    fn enter(&mut self, folder: &Entry) {
        let known = self.pending.len();
        for inner in fs::read_dir(&folder.path).into_iter().flatten().flatten() {
            let (path, part) = (inner.path(), part_of(&inner.file_name().to_string_lossy()));
            let is_folder = inner.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && path.is_dir());
            let key = format!("{}{part}{}", folder.key, if is_folder { "/" } else { "" });
            if key.starts_with(&self.prefix) || is_folder && self.prefix.starts_with(&key) {
                self.pending.push(Entry { key, path, is_folder });
            }
        }
        self.pending[known..].sort_unstable_by(|a, b| b.key.cmp(&a.key));
    }
}
