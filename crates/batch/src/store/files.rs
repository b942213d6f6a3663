//! Uploading, listing, reading and deleting files.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use tailrace_core::Error;
use tempfile::NamedTempFile;

use super::folder::{FILES, OBJECT_BYTES, persist};
use super::{FileObject, Index, Store, StoredFile, not_found, random_id};
use crate::disk_error;

const MAX_NAME_CHARS: usize = 255;

/// A file on its way in. If it is dropped, nothing is left of it.
pub struct Upload {
    partial: NamedTempFile,
    room: Room,
}

/// Bytes that count against the folder's size until this is dropped.
struct Room {
    store: Arc<Store>,
    bytes: u64,
}

impl Room {
    fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.store.folder.take(bytes).map(|()| self.bytes += bytes)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.store.folder.give_back(self.bytes);
    }
}

impl Upload {
    pub fn begin(store: Arc<Store>) -> Result<Self, Error> {
        let mut upload = Self { partial: store.folder.partial()?, room: Room { store, bytes: 0 } };
        upload.room.grow(OBJECT_BYTES).map(|()| upload)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.room.grow(bytes.len() as u64)?;
        self.partial.write_all(bytes).map_err(disk_error)
    }

    pub fn finish(self, owner: &str, name: &str, lifetime: Option<u64>, now: u64) -> Result<FileObject, Error> {
        let Self { partial, mut room } = self;
        let (name, bytes) = (name.chars().take(MAX_NAME_CHARS).collect(), room.bytes - OBJECT_BYTES);
        let file = FileObject::new(random_id("file-"), name, "batch", bytes, now, room.store.lifetime(lifetime));
        // A large file takes long to reach the disk, and the index is not held meanwhile.
        partial.as_file().sync_data().map_err(disk_error)?;
        let mut index = room.store.index();
        persist(partial, &room.store.folder.content_path(&file.id))?;
        // From here on it is a sweep that frees the contents.
        room.bytes = OBJECT_BYTES;
        room.store.add_file(&mut index, owner, file.clone())?;
        room.bytes = 0;
        Ok(file)
    }
}

impl Store {
    pub(super) fn add_file(&self, index: &mut Index, owner: &str, file: FileObject) -> Result<(), Error> {
        let stored = StoredFile { owner: owner.to_owned(), serial: index.next_serial(), file };
        self.folder.write(FILES, &stored.file.id, &stored)?;
        index.files.insert(stored.file.id.clone(), stored);
        Ok(())
    }

    /// The newest comes first.
    pub fn files(&self, owner: &str) -> Vec<FileObject> {
        let index = self.index();
        let mut own = Vec::from_iter(index.files.values().filter(|stored| stored.owner == owner));
        own.sort_by_key(|stored| Reverse(stored.serial));
        own.into_iter().map(|stored| stored.file.clone()).collect()
    }

    pub fn file(&self, owner: &str, id: &str) -> Result<FileObject, Error> {
        self.index().file(owner, id).cloned()
    }

    pub fn content(&self, owner: &str, id: &str) -> Result<(FileObject, File), Error> {
        let index = self.index();
        let file = index.file(owner, id)?;
        Ok((file.clone(), File::open(self.folder.content_path(&file.id)).map_err(disk_error)?))
    }

    pub fn delete_file(&self, owner: &str, id: &str) -> Result<(), Error> {
        let mut index = self.index();
        index.file(owner, id)?;
        self.folder.remove(FILES, id)?;
        index.files.remove(id);
        if index.contents_of_unfinished_batches().contains(id) { Ok(()) } else { self.folder.remove_content(id) }
    }
}

impl Index {
    pub(super) fn file(&self, owner: &str, id: &str) -> Result<&FileObject, Error> {
        let own = self.files.get(id).filter(|stored| stored.owner == owner);
        own.map(|stored| &stored.file).ok_or_else(|| not_found("file", id))
    }
}
