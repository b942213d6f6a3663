//! Where a compiled model is written before it takes its place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::manifest::{MANIFEST_FILE, Manifest};
use crate::Error;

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
        let old_files: Vec<_> =
            Manifest::read(&target).iter().flat_map(Manifest::file_names).map(str::to_owned).collect();
        let folder = match fs::read_dir(&target) {
            Err(error) if error.kind() == ErrorKind::NotFound => target.with_added_extension(&PARTIAL[1..]),
            Err(error) => return Err(Error::io(&target)(error)),
            Ok(entries) => {
                let mut names = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
                if let Some(name) =
                    names.find(|name| !name.starts_with('.') && name != "lost+found" && !old_files.contains(name))
                {
                    return Err(Error::Compiled(format!(
                        "{} holds `{name}`, which is not part of a compiled model that can be replaced; choose a new or empty folder",
                        target.display()
                    )));
                }
                target.join(PARTIAL)
            }
        };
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
            for name in self.old_files.iter().filter(|name| !is_new(name) && !name.contains('/')) {
                _ = fs::remove_file(self.target.join(name));
            }
            File::open(&self.target)?.sync_all()
        };
        commit().map_err(Error::io(&self.target))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}
