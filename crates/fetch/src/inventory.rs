//! What the caches hold, and taking it out of them.
//!
//! The hub's cache is shared with other programs, so it may hold any repository and any files.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tailrace_aws::split_s3_uri;
use tailrace_checkpoint::Error;

use crate::hub::{Cache, is_hub_id, parts_with_tag, split_tag};
use crate::shared::SOURCE_FILE;
use crate::{HubSettings, archive, mirror, stem_of_model_file};

/// A hub repository, a copy from S3 or an unpacked archive; or some files of a repository.
pub struct Cached {
    /// As it is given to `rm`.
    pub name: String,
    pub folder: PathBuf,
    /// Other programs use it too.
    pub is_shared: bool,
    /// Largest first.
    pub files: Vec<CachedFile>,
    /// What removing it frees.
    pub bytes: u64,
    pub modified: Option<SystemTime>,
    /// It is the whole folder, unless these paths are given.
    only: Option<Vec<PathBuf>>,
    /// Whoever fetches into it locks a file here.
    locks: PathBuf,
}

pub struct CachedFile {
    /// Within its repository or archive.
    pub name: String,
    pub bytes: u64,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// All files and links under a folder. No link is followed.
fn walk(folder: &Path) -> Vec<PathBuf> {
    let (mut folders, mut found) = (vec![folder.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in entries(&folder) {
            if path.symlink_metadata().is_ok_and(|it| it.is_dir()) { folders.push(path) } else { found.push(path) }
        }
    }
    found
}

/// Each file under one of these folders, with its name within that folder.
fn named_files(folders: impl Iterator<Item = PathBuf>) -> Vec<(String, PathBuf)> {
    let mut files = Vec::new();
    for folder in folders {
        let name = |path: &Path| path.strip_prefix(&folder).unwrap_or(path).to_string_lossy().into_owned();
        files.extend(walk(&folder).into_iter().map(|path| (name(&path), path)));
    }
    files
}

impl Cached {
    /// `files` are what a user knows it by, and `paths` all that it has on disk.
    fn new(name: String, folder: &Path, locks: &Path, files: &[(String, PathBuf)], paths: &[PathBuf]) -> Self {
        let size = |path: &PathBuf| path.metadata().map_or(0, |file| file.len());
        // Revisions share most of their files.
        let distinct = BTreeSet::from_iter(files.iter().map(|(name, path)| (size(path), name.clone())));
        let on_disk =
            Vec::from_iter(paths.iter().filter_map(|path| path.symlink_metadata().ok()).filter(|it| it.is_file()));
        Self {
            name,
            folder: folder.to_owned(),
            is_shared: false,
            files: distinct.into_iter().rev().map(|(bytes, name)| CachedFile { name, bytes }).collect(),
            bytes: on_disk.iter().map(|file| file.len()).sum(),
            modified: on_disk.iter().filter_map(|file| file.modified().ok()).max(),
            only: None,
            locks: locks.to_owned(),
        }
    }

    fn repository(id: String, settings: &HubSettings) -> Self {
        let Cache { folder, locks } = Cache::new(&settings.cache, &id);
        let files = named_files(entries(&folder.join("snapshots")));
        Self { is_shared: true, ..Self::new(id, &folder, &locks, &files, &walk(&folder)) }
    }

    /// The files of a repository that `pick` names, with the blobs that no other file links to.
    fn part_of_repository(
        name: &str,
        id: &str,
        pick: impl Fn(&[String]) -> Vec<String>,
        settings: &HubSettings,
    ) -> Self {
        let Cache { folder, locks } = Cache::new(&settings.cache, id);
        let all = named_files(entries(&folder.join("snapshots")));
        let picked = pick(&Vec::from_iter(all.iter().map(|(name, _)| name.clone())));
        let (files, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|(name, _)| picked.contains(name));
        let blobs_of = |files: &[(String, PathBuf)]| {
            let links = files.iter().filter_map(|(_, path)| path.read_link().ok());
            HashSet::<PathBuf>::from_iter(
                links.filter_map(|target| Some(folder.join("blobs").join(target.file_name()?))),
            )
        };
        let (own, kept) = (blobs_of(&files), blobs_of(&others));
        let paths = Vec::from_iter(files.iter().map(|(_, path)| path).chain(own.difference(&kept)).cloned());
        Self {
            is_shared: true,
            only: Some(paths.clone()),
            ..Self::new(name.to_owned(), &folder, &locks, &files, &paths)
        }
    }

    /// A folder of Tailrace's own cache. One that does not say what it is a copy of goes by its path.
    fn copy(home: PathBuf) -> Self {
        let name = fs::read_to_string(home.join(SOURCE_FILE)).unwrap_or_else(|_| home.display().to_string());
        let files = named_files([home.join("files")].into_iter().chain(entries(&home.join("unpacked"))));
        Self::new(name, &home, &home, &files, &walk(&home))
    }

    /// One file of a copy from S3, with what was unpacked from it.
    fn part_of_copy(name: &str, home: PathBuf, file: &str, settings: &HubSettings) -> Self {
        let files = Vec::from_iter(home.join("files").join(file).canonicalize().map(|path| (file.to_owned(), path)));
        let only = Vec::from_iter(files.iter().flat_map(|(_, path)| [path.clone(), archive::home_of(path, settings)]));
        let paths = Vec::from_iter(only.iter().flat_map(|path| walk(path).into_iter().chain([path.clone()])));
        Self { only: Some(only), ..Self::new(name.to_owned(), &home, &home, &files, &paths) }
    }

    /// It is refused while something is being fetched into it. A server that has loaded the model is not disturbed.
    pub fn remove(self) -> Result<(), Error> {
        let locks = entries(&self.locks).filter(|path| path.to_string_lossy().ends_with("lock"));
        let mut held = Vec::new();
        for lock in locks.filter_map(|path| File::open(path).ok()) {
            if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
                return Err(Error::Fetch(format!("{} is being fetched; wait for that, or stop it", self.name)));
            }
            held.push(lock);
        }
        match &self.only {
            None => fs::remove_dir_all(&self.folder).map_err(Error::io(&self.folder)),
            Some(paths) => {
                let mut present = paths.iter().filter(|path| path.symlink_metadata().is_ok());
                let remove =
                    |path: &PathBuf| if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
                present.try_for_each(|path| remove(path).map_err(Error::io(path)))
            }
        }
    }
}

fn copies(settings: &HubSettings) -> impl Iterator<Item = Cached> {
    let homes = [mirror::FOLDER, archive::FOLDER].into_iter().flat_map(|kind| entries(&settings.own_cache.join(kind)));
    homes.filter(|home| home.is_dir()).map(Cached::copy)
}

/// All that the caches hold, by name.
pub fn list(settings: &HubSettings) -> Vec<Cached> {
    let ids = entries(&settings.cache).filter_map(|folder| Cache::id_of(folder.file_name()?.to_str()?));
    let mut all = Vec::from_iter(ids.map(|id| Cached::repository(id, settings)).chain(copies(settings)));
    all.sort_by_key(|cached| cached.name.to_lowercase());
    all
}

/// What the caches hold of a model, which is named as for `run`. A user's own files are never among it.
pub fn find(model: &str, settings: &HubSettings) -> Result<Cached, Error> {
    let is_file = stem_of_model_file(model).is_some();
    let in_repository = model.match_indices('/').nth(1).map(|(at, _)| (&model[..at], &model[at + 1..]));
    let found = if let Some(copy) = copies(settings).find(|copy| copy.name == model) {
        copy
    } else if let Some((bucket, key)) = split_s3_uri(model) {
        match key.rsplit_once('/').unwrap_or(("", key)) {
            (prefix, file) if is_file => {
                Cached::part_of_copy(model, mirror::home_of(bucket, prefix, settings), file, settings)
            }
            _ => Cached::copy(mirror::home_of(bucket, key, settings)),
        }
    } else if let Ok(path) = Path::new(model).canonicalize() {
        let home = archive::home_of(&path, settings);
        if !home.exists() {
            return Err(Error::Missing(format!("{model} is your own, and no copy in a cache; delete it yourself")));
        }
        Cached::copy(home)
    } else if let Some((id, tag)) = split_tag(model).filter(|(id, _)| is_hub_id(id)) {
        Cached::part_of_repository(model, id, |files| parts_with_tag(files, tag), settings)
    } else if let Some((id, file)) = in_repository.filter(|(id, _)| is_hub_id(id)) {
        Cached::part_of_repository(model, id, |_| vec![file.to_owned()], settings)
    } else if is_hub_id(model) {
        Cached::repository(model.to_owned(), settings)
    } else {
        return Err(not_cached(model));
    };
    let is_there = found.only.as_ref().map_or(found.folder.is_dir(), |paths| !paths.is_empty());
    if is_there { Ok(found) } else { Err(not_cached(model)) }
}

fn not_cached(model: &str) -> Error {
    Error::Missing(format!("`{model}` is not in the cache; `tailrace list` shows what is"))
}
