//! Where a compiled model is written, and how it then takes its place.
//!
//! A new folder is staged beside its place, and appears in one rename. A folder that exists may be a mount point or
//! hold hidden files of the user's, so it is staged inside, and its files are replaced one by one:
//!
//! 1. The old model is linked into `.tailrace-old`, and its manifest is moved there.
//! 2. The new files are moved in, and the new manifest last.
//! 3. `.tailrace-old` is deleted.
//!
//! So a manifest only ever lies beside a whole model. After a kill within step 2, the reader finds the old model by
//! [`set_aside_in`], and the next compile puts it back before it begins.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::manifest::{MANIFEST_FILE, Manifest, is_compiled};
use super::ownership::{Written, visible_names};
use crate::Error;

const PARTIAL: &str = ".tailrace-partial";
const OLD: &str = ".tailrace-old";
/// This names a link within `OLD` that is on its way to replace a file.
const LINK: &str = ".link";

/// Where the whole model is, if a compile was killed while it replaced the one in `folder`.
pub(crate) fn set_aside_in(folder: &Path) -> Option<PathBuf> {
    Some(folder.join(OLD)).filter(|old| !is_compiled(folder) && is_compiled(old))
}

pub(crate) struct Staging {
    target: PathBuf,
    folder: PathBuf,
    /// What earlier compiles wrote into `target`. `None` if that is a new folder.
    written: Option<Written>,
    /// While files are being moved, the staged manifest is the only proof of who wrote them.
    must_stay: bool,
    /// Keeps a second writer out.
    _lock: File,
}

impl Staging {
    pub fn begin(target: &Path) -> Result<Self, Error> {
        let target: PathBuf = target.components().collect();
        match fs::read_dir(&target) {
            // The target may be neither a dangling link nor a path such as `missing/..`, which creating `missing` would
            // bring to life.
            Err(error)
                if error.kind() == ErrorKind::NotFound && !target.is_symlink() && target.file_name().is_some() =>
            {
                Self::beside(target)
            }
            Err(error) => Err(Error::io(&target)(error)),
            Ok(_) => Self::inside(target),
        }
    }

    fn beside(target: PathBuf) -> Result<Self, Error> {
        let folder = target.with_added_extension(&PARTIAL[1..]);
        refuse_link(&folder)?;
        fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        let lock = lock(&folder, &target)?;
        // A run that was killed may have left files.
        remove_all_but(&folder, &[]).map_err(Error::io(&folder))?;
        Ok(Self { target, folder, written: None, must_stay: false, _lock: lock })
    }

    fn inside(target: PathBuf) -> Result<Self, Error> {
        let folder = target.join(PARTIAL);
        let old = target.join(OLD);
        refuse_link(&folder)?;
        refuse_link(&old)?;
        let lock = lock(&target, &target)?;
        let written = Written::by_manifests_in(&[&target, &old, &folder]);
        written.check(&target)?;

        if set_aside_in(&target).is_some() {
            let manifest = Manifest::read(&old)?;
            install(&manifest, &old, &target, link_over).map_err(Error::io(&target))?;
        } else if !is_compiled(&target) {
            // The first compile into this folder may have been killed while it moved its files in.
            remove_all_but(&target, &[]).map_err(Error::io(&target))?;
        }
        for leftover in [&old, &folder] {
            unless_absent(fs::remove_dir_all(leftover)).map_err(Error::io(leftover))?;
        }
        fs::create_dir(&folder).map_err(Error::io(&folder))?;
        Ok(Self { target, folder, written: Some(written), must_stay: false, _lock: lock })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn commit(mut self, manifest: &Manifest) -> Result<(), Error> {
        let Some(written) = &self.written else {
            let renamed = sync(&self.folder).and_then(|()| fs::rename(&self.folder, &self.target));
            return renamed.map_err(Error::io(&self.target));
        };
        // Packing can take minutes, in which the user may have added or edited a file.
        written.check(&self.target)?;

        let old = self.target.join(OLD);
        if is_compiled(&self.target) {
            let replaced = Manifest::read(&self.target)?;
            fs::create_dir(&old).and_then(|()| set_aside(&replaced, &self.target, &old)).map_err(Error::io(&old))?;
        }
        self.must_stay = true;
        let rename = |from: &Path, to: &Path| fs::rename(from, to);
        install(manifest, &self.folder, &self.target, rename).map_err(Error::io(&self.target))?;
        self.must_stay = false;
        _ = fs::remove_dir_all(old);
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.must_stay {
            _ = fs::remove_dir_all(&self.folder);
        }
    }
}

fn refuse_link(folder: &Path) -> Result<(), Error> {
    match folder.is_symlink() {
        true => Err(Error::Compiled(format!("{} is in the way; delete it", folder.display()))),
        false => Ok(()),
    }
}

/// Where the file system has no locks, it goes on without one.
fn lock(folder: &Path, target: &Path) -> Result<File, Error> {
    let handle = File::open(folder).map_err(Error::io(folder))?;
    match handle.try_lock() {
        Err(fs::TryLockError::WouldBlock) => {
            Err(Error::Compiled(format!("another process is compiling into {}", target.display())))
        }
        _ => Ok(handle),
    }
}

fn set_aside(manifest: &Manifest, target: &Path, old: &Path) -> io::Result<()> {
    for name in contents(manifest) {
        // A damaged model may lack a file.
        unless_absent(link_or_copy(&target.join(name), &old.join(name)))?;
    }
    move_manifest(target, old)
}

/// Makes `target` hold the model in `source`, and nothing else. `bring` puts one file in the place of another.
fn install(
    manifest: &Manifest,
    source: &Path,
    target: &Path,
    bring: fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let names = Vec::from_iter(contents(manifest));
    for name in &names {
        bring(&source.join(name), &target.join(name))?;
    }
    remove_all_but(target, &names)?;
    move_manifest(source, target)
}

/// The model's files, without the manifest itself. A name that would lead out of the folder is none of them.
fn contents(manifest: &Manifest) -> impl Iterator<Item = &str> {
    manifest.file_names().filter(|name| *name != MANIFEST_FILE && !name.contains('/'))
}

/// The files are on disk before the manifest that vouches for them is, so a power cut is no worse than a kill.
fn move_manifest(from: &Path, to: &Path) -> io::Result<()> {
    sync(to)?;
    fs::rename(from.join(MANIFEST_FILE), to.join(MANIFEST_FILE))?;
    sync(to).and_then(|()| sync(from))
}

/// Leaves `from` where it is. It may be absent, if the model that was set aside was damaged.
fn link_over(from: &Path, to: &Path) -> io::Result<()> {
    let link = from.with_file_name(LINK);
    unless_absent(fs::remove_file(&link))?;
    unless_absent(link_or_copy(from, &link).and_then(|()| fs::rename(&link, to)))
}

/// FAT and some network file systems have no hard links.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).and_then(|_| sync(to)))
}

/// Hidden files stay too.
fn remove_all_but(folder: &Path, kept: &[&str]) -> io::Result<()> {
    let names = visible_names(folder)?;
    let mut others = names.iter().filter(|name| !kept.iter().any(|kept| name == kept));
    others.try_for_each(|name| fs::remove_file(folder.join(name)))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
