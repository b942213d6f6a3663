//! A model repository on the Hugging Face hub, read through the standard cache.

mod cache;
mod client;
mod download;
mod settings;

use std::path::{Path, PathBuf};

pub use settings::HubSettings;

use self::cache::Cache;
use self::client::{Hub, Lookup};
use tailrace_checkpoint::Error;
use tailrace_checkpoint::{ADAPTER_FILE, Store, adapter_refusal, stays_inside};

/// One commit of a repository. All files come from it, even if its branch moves meanwhile.
pub(crate) struct Repo {
    cache: Cache,
    revision: String,
    commit: String,
    /// Or why only the cache may be used.
    hub: Result<Hub, Error>,
}

pub fn is_hub_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

impl Repo {
    /// The repository must have `first_file`.
    pub fn open(id: &str, revision: &str, first_file: &str, settings: HubSettings) -> Result<Self, Error> {
        if !stays_inside(revision) {
            return Err(Error::Fetch(format!("`{revision}` is not a branch, a tag or a commit")));
        }
        let cache = Cache::new(&settings.cache, id);
        let is_commit = revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        let known = if is_commit { Some(revision.to_owned()) } else { cache.commit_of(revision) };
        let cached = known.filter(|commit| cache.snapshot(commit, first_file).exists());
        let resolve = || {
            if settings.offline {
                return Err(Error::Fetch(format!("cannot fetch {id} into the cache, because HF_HUB_OFFLINE is set")));
            }
            let hub = Hub::new(id, settings)?;
            match hub.look_up(revision, first_file)? {
                Lookup::Found(remote) => Ok((remote.commit, hub)),
                Lookup::Absent { .. } if matches!(hub.look_up(revision, ADAPTER_FILE), Ok(Lookup::Found(_))) => {
                    Err(adapter_refusal(id))
                }
                Lookup::Absent { .. } => Err(Error::Missing(format!(
                    "`{id}` is not a folder, and the hub has no such model with a {first_file} at revision `{revision}`"
                ))),
            }
        };
        let (commit, hub) = match (resolve(), cached) {
            (Ok((commit, hub)), _) => (commit, Ok(hub)),
            // What was fetched once keeps working, whatever has become of the network or the token.
            (Err(error), Some(commit)) => (commit, Err(error)),
            (Err(error), None) => return Err(error),
        };
        Ok(Self { cache, revision: revision.to_owned(), commit, hub })
    }
}

impl Store for Repo {
    fn folder_with(&self, _names: &[&str]) -> Result<Option<&Path>, Error> {
        Ok(None)
    }

    fn why_lacking(&self, _what: &str) -> Option<String> {
        self.hub.as_ref().err().map(|error| format!(" in the cache: {error}"))
    }

    /// Points the revision at this commit. Until all its files are there, the last whole one stays the fallback.
    fn mark_whole(&self) {
        if self.revision != self.commit && self.cache.commit_of(&self.revision).as_ref() != Some(&self.commit) {
            // A read-only cache is no reason to fail.
            _ = self.cache.set_commit(&self.revision, &self.commit);
        }
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let path = self.cache.snapshot(&self.commit, name);
        if path.exists() {
            return Ok(Some(path));
        }
        let Some(hub) = self.hub.as_ref().ok().filter(|_| !self.cache.is_known_absent(&self.commit, name)) else {
            return Ok(None);
        };
        let remote = match hub.look_up(&self.commit, name)? {
            Lookup::Found(remote) => remote,
            Lookup::Absent { is_certain } => {
                if is_certain {
                    _ = self.cache.mark_absent(&self.commit, name);
                }
                return Ok(None);
            }
        };
        let (blob, _lock) = self.cache.lock_blob(&remote.etag)?;
        if !blob.metadata().is_ok_and(|blob| blob.len() == remote.size) {
            download::download(|| hub.get(&self.commit, name), name, &remote, &blob, hub.shows_progress())?;
        }
        self.cache.link(&self.commit, name, &remote.etag)?;
        Ok(Some(path))
    }
}
