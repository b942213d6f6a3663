//! Where a compiled model is written before it takes its place.

use std::fs::{self, File, ReadDir};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::manifest::{MANIFEST_FILE, Manifest, is_compiled, weights_file};
use crate::{Error, Precision, TextFiles};

const PARTIAL: &str = ".tailrace-partial";

/// A new folder is staged beside its place, and appears in one rename. One that exists may be a
/// mount point, so it is staged inside, and its manifest is replaced last.
pub(crate) struct Staging {
    target: PathBuf,
    folder: PathBuf,
    /// The files of the compiled model that is being replaced.
    old_files: Vec<String>,
    /// Also keeps a second writer out.
    handle: File,
}

impl Staging {
    pub fn begin(target: &Path) -> Result<Self, Error> {
        let target: PathBuf = target.components().collect();
        let (folder, old_files) = match fs::read_dir(&target) {
            // Not a dangling link, and not a path such as `missing/..`, which creating `missing` would bring to life.
            Err(error)
                if error.kind() == ErrorKind::NotFound && !target.is_symlink() && target.file_name().is_some() =>
            {
                (target.with_added_extension(&PARTIAL[1..]), Vec::new())
            }
            Err(error) => return Err(Error::io(&target)(error)),
            Ok(entries) => (target.join(PARTIAL), replaceable_files(&target, entries)?),
        };
        if folder.is_symlink() {
            return Err(Error::Compiled(format!("{} is in the way; delete it", folder.display())));
        }
        let handle = fs::create_dir_all(&folder).and_then(|()| File::open(&folder)).map_err(Error::io(&folder))?;
        if let Err(fs::TryLockError::WouldBlock) = handle.try_lock() {
            return Err(Error::Compiled(format!("another process is compiling into {}", target.display())));
        }
        Ok(Self { target, folder, old_files, handle })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn commit(self, manifest: &Manifest) -> Result<(), Error> {
        let commit = || -> io::Result<()> {
            let is_new = |name: &str| manifest.file_names().any(|new| new == name);
            if !self.folder.starts_with(&self.target) {
                // A run that was killed may have left others.
                for entry in
                    fs::read_dir(&self.folder)?.flatten().filter(|entry| !is_new(&entry.file_name().to_string_lossy()))
                {
                    fs::remove_file(entry.path())?;
                }
                self.handle.sync_all()?;
                return fs::rename(&self.folder, &self.target);
            }
            debug_assert_eq!(manifest.file_names().last(), Some(MANIFEST_FILE));
            manifest.file_names().try_for_each(|name| fs::rename(self.path(name), self.target.join(name)))?;
            for name in self.old_files.iter().filter(|name| !is_new(name)) {
                _ = fs::remove_file(self.target.join(name));
            }
            File::open(&self.target)?.sync_all()
        };
        commit().map_err(Error::io(&self.target))
    }
}

/// Goes by names alone, so that a damaged, newer or half-replaced model can be compiled again.
fn replaceable_files(target: &Path, entries: ReadDir) -> Result<Vec<String>, Error> {
    let names = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let names = Vec::from_iter(names.filter(|name| !name.starts_with('.') && name != "lost+found"));
    let was_compiled = is_compiled(target) || target.join(PARTIAL).exists();
    let is_ours = |name: &str| {
        name == MANIFEST_FILE
            || TextFiles::NAMES.contains(&name)
            || Precision::ALL.iter().any(|&known| weights_file(known) == name)
    };
    match names.iter().find(|name| !(was_compiled && is_ours(name))) {
        None => Ok(names),
        Some(name) => Err(Error::Compiled(format!(
            "{} holds `{name}`, which is not part of a compiled model; choose a new or empty folder",
            target.display()
        ))),
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}
