//! Tells the files that a compile wrote, which the next one may replace, from those of the user.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use tailrace_kernels::Mapped;

use super::manifest::{MANIFEST_FILE, Manifest, checksum};
use crate::Error;

/// The manifests of the models whose files may be in a folder. After a kill there can be two.
pub(super) struct Written(Vec<Manifest>);

impl Written {
    /// A manifest that is absent or damaged vouches for nothing.
    pub fn by_manifests_in(folders: &[&Path]) -> Self {
        Self(folders.iter().filter_map(|folder| Manifest::read(folder).ok()).collect())
    }

    /// Refuses a folder that holds anything but what those manifests list.
    pub fn check(&self, folder: &Path) -> Result<(), Error> {
        let mut names = visible_names(folder).map_err(Error::io(folder))?;
        // A manifest that cannot be read is the reason why the other files are unknown.
        names.sort_by_key(|name| name != MANIFEST_FILE);
        for name in names {
            let path = folder.join(&name);
            let name = name.to_string_lossy();
            if let Some(objection) = self.objection(folder, &path, &name).map_err(Error::io(&path))? {
                return Err(Error::Compiled(format!(
                    "{} holds `{name}`, which {objection}, or choose a new or empty folder",
                    folder.display()
                )));
            }
        }
        Ok(())
    }

    /// Why a file may not be replaced, and what to do about it.
    fn objection(&self, folder: &Path, path: &Path, name: &str) -> io::Result<Option<&'static str>> {
        const FOREIGN: &str = "compile did not write; move it away";
        if !fs::symlink_metadata(path)?.is_file() {
            return Ok(Some(FOREIGN));
        }
        if name == MANIFEST_FILE {
            let unreadable = "is edited, damaged or too new to say which files compile wrote; delete the folder";
            return Ok(Manifest::read(folder).is_err().then_some(unreadable));
        }
        // Nobody edits packed weights, and compiling again is how damaged ones are mended.
        if self.0.iter().any(|manifest| manifest.weights_file == name) {
            return Ok(None);
        }
        let known = Vec::from_iter(self.0.iter().filter_map(|manifest| manifest.files.get(name)));
        if known.is_empty() {
            return Ok(Some(FOREIGN));
        }
        let is_unchanged = known.contains(&&checksum(&[&Mapped::open(&File::open(path)?)?]));
        Ok((!is_unchanged).then_some("has changed since compile wrote it; move it away"))
    }
}

/// Returns the names in a folder, sorted. Hidden files, and the folder that a file system keeps at its root, are
/// neither checked nor touched.
pub(super) fn visible_names(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b".") && name != "lost+found");
    names.sort();
    Ok(names)
}
