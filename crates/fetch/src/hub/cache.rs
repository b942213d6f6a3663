//! One repository's folder in the Hugging Face cache, laid out as `huggingface_hub` lays it out, so
//! that each finds what the other has fetched.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::shared::lock;
use tailrace_checkpoint::Error;

const PARTIAL: &str = ".partial";

pub(crate) struct Cache {
    pub folder: PathBuf,
    pub locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The id of the model that has a folder of this name.
    pub fn id_of(folder: &str) -> Option<String> {
        Some(folder.strip_prefix("models--")?.replacen("--", "/", 1))
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<(), Error> {
        self.replace(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))
    }

    pub fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// The commit that `revision` stood for when it was last fetched whole.
    pub fn known_commit(&self, revision: &str) -> Option<String> {
        let is_commit = revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_commit { Some(revision.to_owned()) } else { self.commit_of(revision) }
    }

    /// The paths of the files that have been fetched from a commit.
    pub fn list(&self, commit: &str) -> Vec<String> {
        let (mut folders, mut files) = (vec![String::new()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in self.snapshot(commit, &folder).read_dir().into_iter().flatten().flatten() {
                let path = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path + "/")
                } else {
                    files.push(path)
                }
            }
        }
        files
    }

    pub fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) -> Result<(), Error> {
        self.replace(&self.absence(commit, name), |path| fs::write(path, ""))
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Waits until no other process is fetching this blob. Returns its path, and the lock to hold.
    pub fn lock_blob(&self, etag: &str) -> Result<(PathBuf, File), Error> {
        let blob = self.folder.join("blobs").join(etag);
        let lock = self.locks.join(format!("{etag}.lock"));
        create_parent(&blob)?;
        create_parent(&lock)?;
        let file = File::options().create(true).append(true).open(&lock).map_err(Error::io(&lock))?;
        file.lock().map_err(Error::io(lock))?;
        Ok((blob, file))
    }

    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<(), Error> {
        let target = format!("{}blobs/{etag}", "../".repeat(name.matches('/').count() + 2));
        // Some mounted file systems have no symbolic links.
        let copy = |path: &Path| fs::copy(self.folder.join("blobs").join(etag), path).map(drop);
        self.replace(&self.snapshot(commit, name), |path| symlink(&target, path).or_else(|_| copy(path)))
    }

    /// Makes `path` under another name and moves it into place, so that nobody sees half of it.
    fn replace(&self, path: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> Result<(), Error> {
        create_parent(path)?;
        let _lock = lock(&self.locks)?;
        // What a kill has left may be a link, and a write would go through it.
        _ = fs::remove_file(self.folder.join(PARTIAL));
        let partial = tempfile::Builder::new().prefix(PARTIAL).rand_bytes(0).make_in(&self.folder, make);
        partial.and_then(|partial| Ok(partial.persist(path)?)).map_err(Error::io(path))
    }
}

fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::io(parent)))
}

#[test]
fn a_link_that_a_kill_has_left_is_neither_followed_nor_kept() {
    let root = tempfile::tempdir().unwrap();
    let cache = Cache::new(root.path(), "owner/name");
    let (blob, _lock) = cache.lock_blob("tag").unwrap();
    fs::write(&blob, "weights").unwrap();
    symlink(&blob, cache.folder.join(PARTIAL)).unwrap();
    cache.link("commit", "inner/file", "tag").unwrap();
    assert_eq!(fs::read_to_string(cache.snapshot("commit", "inner/file")).unwrap(), "weights");
    assert_eq!(cache.folder.read_dir().unwrap().count(), ["blobs", "snapshots"].len());
}
