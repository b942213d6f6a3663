//! The LoRA adapters that requests can name. Their weights are loaded on use, within a memory budget.

mod memory;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use futures_util::FutureExt;
use tailrace_backend::{AdapterLoader, AdapterWeights};
use tailrace_core::{AdapterInfo, Adapters, BoxFuture, Error, ErrorKind, NewAdapter};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use self::memory::{Loaded, Memory, Watcher};
use crate::input::lanes::Work;

const MAX_ADAPTERS: usize = 100_000;
const MAX_NAME_BYTES: usize = 256;

pub(crate) struct Registry {
    /// `None` for a back end that takes no adapters.
    loader: Option<Arc<dyn AdapterLoader>>,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    memory: Memory,
    /// The model is itself an adapter, which a request gets unless it names another.
    own: Option<Lease>,
}

struct Entry {
    folder: PathBuf,
    bytes: usize,
    is_pinned: bool,
    /// Whoever loads the weights holds this lock, so that they are read once.
    loaded: tokio::sync::Mutex<Weak<Loaded>>,
    /// Each open request holds this for reading.
    open: Arc<RwLock<()>>,
}

/// A request's hold on an adapter, which stays in memory for as long as there is one.
#[derive(Clone)]
pub(crate) struct Lease {
    loaded: Arc<Loaded>,
    _open: Option<Arc<OwnedRwLockReadGuard<()>>>,
    /// It is dropped last, when the weights may have become idle.
    _watcher: Watcher,
}

impl Lease {
    pub fn weights(&self) -> &AdapterWeights {
        &self.loaded.weights
    }

    /// The digest of its contents, which is part of every cache key that it shapes.
    pub fn digest(&self) -> [u8; 32] {
        self.loaded.digest
    }
}

impl Registry {
    pub fn new(loader: Option<Arc<dyn AdapterLoader>>, budget: usize) -> Self {
        Self { loader, entries: Mutex::default(), memory: Memory::new(budget), own: None }
    }

    /// Loads the adapter that the model is. It counts as part of the model, and not against the budget. This blocks.
    pub fn set_own(&mut self, folder: &Path) -> Result<(), Error> {
        let (weights, digest) = self.loader()?.load(folder).map_err(unusable)?;
        let loaded = Arc::new(Loaded::unbudgeted(weights, digest));
        self.own = Some(Lease { loaded, _open: None, _watcher: self.memory.watcher() });
        Ok(())
    }

    /// Registers an adapter whose weights are loaded at their first use. This blocks.
    pub fn add(&self, name: &str, folder: &Path) -> Result<(), Error> {
        let adapter = NewAdapter { name: name.to_owned(), folder: folder.to_owned(), ..NewAdapter::default() };
        self.check_name(&adapter)?;
        let entry = self.new_entry(&adapter, inspect(&*self.loader()?, folder)?)?;
        self.insert(&adapter, entry)
    }

    /// Waits until the adapter that a request names is in memory.
    pub async fn lease(&self, name: Option<&str>) -> Result<Option<Lease>, Error> {
        let Some(name) = name else { return Ok(self.own.clone()) };
        // An adapter is locked for writing only once it has left the map.
        let open = |entry: &Arc<Entry>| Some((Arc::clone(entry), Arc::clone(&entry.open).try_read_owned().ok()?));
        let (entry, open) = self.entries().get(name).and_then(open).ok_or_else(|| unknown(name))?;
        let watcher = self.memory.watcher();
        Ok(Some(Lease { loaded: self.load(&entry).await?, _open: Some(Arc::new(open)), _watcher: watcher }))
    }

    async fn load(&self, entry: &Entry) -> Result<Arc<Loaded>, Error> {
        let mut slot = entry.loaded.lock().await;
        if !entry.is_pinned {
            self.memory.wait_for_turn().await;
        }
        let loaded = match slot.upgrade() {
            Some(loaded) => loaded,
            None => {
                let room = self.memory.reserve(entry.bytes).await?;
                let (loader, folder) = (self.loader()?, entry.folder.clone());
                let load = move |_: &_| {
                    let (weights, digest) = loader.load(&folder).map_err(unusable)?;
                    Ok(Arc::new(Loaded::new(weights, digest, room)))
                };
                Work::Adapter(entry.bytes).run(load).await?
            }
        };
        *slot = Arc::downgrade(&loaded);
        self.memory.keep(&loaded, entry.is_pinned);
        Ok(loaded)
    }

    /// Frees an adapter's weights, as soon as no request holds them.
    async fn forget(&self, entry: &Entry) {
        self.memory.forget(&*entry.loaded.lock().await);
    }

    fn loader(&self) -> Result<Arc<dyn AdapterLoader>, Error> {
        self.loader.clone().ok_or_else(|| Error::invalid("this model takes no adapters"))
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Entry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_name(&self, adapter: &NewAdapter) -> Result<(), Error> {
        check_name(&self.entries(), adapter)
    }

    fn new_entry(&self, adapter: &NewAdapter, bytes: usize) -> Result<Arc<Entry>, Error> {
        self.memory.check_fits(bytes)?;
        let NewAdapter { folder, pin: is_pinned, .. } = adapter.clone();
        Ok(Arc::new(Entry { folder, bytes, is_pinned, loaded: Default::default(), open: Arc::default() }))
    }

    /// The weights of an adapter that is replaced are no longer kept.
    fn insert(&self, adapter: &NewAdapter, entry: Arc<Entry>) -> Result<(), Error> {
        let mut entries = self.entries();
        check_name(&entries, adapter)?;
        let replaced = entries.insert(adapter.name.clone(), entry);
        // Weights that are being loaded just now are evicted in their turn.
        if let Some(loaded) = replaced.as_ref().and_then(|entry| entry.loaded.try_lock().ok()) {
            self.memory.forget(&loaded);
        }
        Ok(())
    }
}

impl Adapters for Registry {
    fn register(&self, adapter: NewAdapter) -> BoxFuture<'_, Result<(), Error>> {
        async move {
            self.check_name(&adapter)?;
            let (loader, folder) = (self.loader()?, adapter.folder.clone());
            let bytes = Work::Adapter(0).run(move |_| inspect(&*loader, &folder)).await?;
            let entry = self.new_entry(&adapter, bytes)?;
            if adapter.preload || adapter.pin {
                let _watcher = self.memory.watcher();
                self.load(&entry).await?;
            }
            let inserted = self.insert(&adapter, Arc::clone(&entry));
            if inserted.is_err() {
                self.forget(&entry).await;
            }
            inserted
        }
        .boxed()
    }

    fn unregister<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        async move {
            let entry = self.entries().remove(name).ok_or_else(|| unknown(name))?;
            // The caller may leave while it waits, so the weights are let go first.
            self.forget(&entry).await;
            let _closed = entry.open.write().await;
            self.forget(&entry).await;
            Ok(())
        }
        .boxed()
    }

    fn contains(&self, name: &str) -> bool {
        self.entries().contains_key(name)
    }

    fn list(&self) -> Vec<AdapterInfo> {
        let describe = |(name, entry): (&String, &Arc<Entry>)| {
            let is_loaded = entry.loaded.try_lock().is_ok_and(|loaded| loaded.strong_count() > 0);
            AdapterInfo { name: name.clone(), folder: entry.folder.clone(), is_loaded }
        };
        self.entries().iter().map(describe).collect()
    }
}

fn check_name(
    entries: &BTreeMap<String, Arc<Entry>>,
    NewAdapter { name, replace, .. }: &NewAdapter,
) -> Result<(), Error> {
    Err(Error::invalid(match entries.contains_key(name) {
        _ if !(1..=MAX_NAME_BYTES).contains(&name.len()) => {
            format!("an adapter's name must have 1 to {MAX_NAME_BYTES} bytes")
        }
        true if !replace => format!("there is an adapter `{name}` already; unload it first, or choose another name"),
        false if entries.len() >= MAX_ADAPTERS => format!("there may be at most {MAX_ADAPTERS} adapters; unload one"),
        _ => return Ok(()),
    }))
}

fn inspect(loader: &dyn AdapterLoader, folder: &Path) -> Result<usize, Error> {
    match folder.is_dir() {
        true => loader.inspect(folder).map_err(unusable),
        false => Err(Error::new(ErrorKind::NotFound, format!("there is no folder {}", folder.display()))),
    }
}

fn unusable(error: tailrace_backend::Error) -> Error {
    Error::invalid(error.0)
}

fn unknown(name: &str) -> Error {
    let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    Error::new(ErrorKind::NotFound, format!("there is no adapter `{name}`; load it first, or give --adapter"))
}
