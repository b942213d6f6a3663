//! A server's folder of files and batches, and the work on them.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tailrace_batch::{Lineup, Store, StoreLimits, Unfinished};
use tailrace_core::{Error, ErrorKind};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::CancellationToken;

use crate::caller::Caller;
use crate::lines::LineAnswerer;
use crate::{Served, Server, unix_time};

/// Each owner's batches run one after the other, and so many owners' side by side.
const MAX_RUNNING: usize = 4;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After a full disk, or an endpoint that is out of reach.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub struct Batches {
    folder: PathBuf,
    limits: StoreLimits,
    /// A server that is never sent a file makes no folder.
    store: Mutex<Option<Arc<Store>>>,
    has_news: Notify,
}

struct Running {
    owner: String,
    task: JoinHandle<()>,
    stop: CancellationToken,
}

/// Decides which batches run.
struct Dispatcher {
    server: Server,
    /// By id.
    running: HashMap<String, Running>,
    /// Those of which the log has said that they cannot run here.
    reported: HashSet<String>,
}

/// The batches that are left to do, with the store that has them.
type Backlog = (Arc<Store>, Vec<Unfinished>);

impl Batches {
    pub fn new(folder: PathBuf, limits: StoreLimits) -> Self {
        Self { folder, limits, store: Mutex::default(), has_news: Notify::new() }
    }

    /// Opens the folder, unless it is open. That may fail now and work later, once another server has let go of it.
    /// This blocks.
    pub fn store(&self) -> Result<Arc<Store>, Error> {
        let mut open = self.store.lock().unwrap_or_else(PoisonError::into_inner);
        match &*open {
            Some(store) => Ok(Arc::clone(store)),
            None => Ok(Arc::clone(open.insert(Arc::new(Store::open(&self.folder, self.limits)?)))),
        }
    }

    /// A batch has been made or cancelled.
    pub(crate) fn notify(&self) {
        self.has_news.notify_one();
    }

    /// Deletes what has expired, and returns what is left to do. This blocks.
    fn look(&self) -> Result<Option<Backlog>, Error> {
        if !self.folder.exists() {
            return Ok(None);
        }
        let store = self.store()?;
        store.sweep(unix_time())?;
        let unfinished = store.unfinished(unix_time());
        Ok(Some((store, unfinished)))
    }
}

impl Server {
    /// Turns on `/v1/files` and `/v1/batches`, and goes on with any batches that the folder has.
    pub fn start_batches(&self, batches: Batches) {
        let batches = Arc::clone(self.batches.get_or_init(|| Arc::new(batches)));
        let dispatcher = Dispatcher { server: self.clone(), running: HashMap::new(), reported: HashSet::new() };
        tokio::spawn(self.cutting.clone().run_until_cancelled_owned(dispatcher.run(batches)));
    }

    pub(crate) fn batches(&self) -> Result<&Arc<Batches>, Error> {
        self.check_running().and_then(|()| self.models())?;
        let off = "this server keeps no files or batches; start `tailrace serve` with --batch-dir";
        self.batches.get().ok_or_else(|| Error::new(ErrorKind::NotFound, off))
    }

    pub(crate) fn lineup(&self) -> Result<Lineup, Error> {
        let models = self.models()?.all();
        let describe = |served: &Served| [vec![served.identity()], served.settings.clone()].concat().join(" ");
        Ok(Lineup {
            models: models.iter().map(describe).collect(),
            adapters: models.iter().flat_map(Served::adapters).collect(),
        })
    }
}

impl Dispatcher {
    async fn run(mut self, batches: Arc<Batches>) {
        let mut last_problem = None;
        loop {
            // A batch that ends after this is still listed as running, so a stale look cannot start it again.
            self.running.retain(|_, running| !running.task.is_finished());
            let looking = Arc::clone(&batches);
            match spawn_blocking(move || looking.look()).await.unwrap_or_else(|_| Err(Error::bug())) {
                Ok(Some((store, unfinished))) => unfinished.into_iter().for_each(|batch| self.consider(batch, &store)),
                Ok(None) => {}
                Err(error) if last_problem.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::warn!("no batch can run: {}: {error}", batches.folder.display());
                    last_problem = Some(error);
                }
            }
            _ = tokio::time::timeout(LOOK_INTERVAL, batches.has_news.notified()).await;
        }
    }

    fn consider(&mut self, batch: Unfinished, store: &Arc<Store>) {
        if let Some(running) = self.running.get(&batch.id) {
            // Its key has been revoked.
            if !batch.is_ending && self.caller_of(&batch).is_err() {
                running.stop.cancel();
            }
            return;
        }
        // Ending a batch takes moments, so it does not wait for its owner's turn, and has places of its own.
        let has_room = match batch.is_ending {
            true => self.running.len() < 2 * MAX_RUNNING,
            false => self.running.len() < MAX_RUNNING && self.running.values().all(|it| it.owner != batch.owner),
        };
        if !has_room || self.server.health().is_err() {
            return;
        }
        let caller = match self.caller_of(&batch) {
            Ok(caller) => caller,
            Err(_) if batch.is_ending => Caller::default(),
            Err(cause) => {
                if self.reported.insert(batch.id.clone()) {
                    tracing::warn!("{} waits, since {cause}", batch.id);
                }
                return;
            }
        };
        let (id, owner, stop) = (batch.id.clone(), batch.owner.clone(), self.server.cutting.child_token());
        let task = work_on(&self.server, Arc::clone(store), batch, caller, stop.clone());
        self.running.insert(id, Running { owner, task, stop });
    }

    /// Or why the batch may not run on this server as it is now.
    fn caller_of(&self, batch: &Unfinished) -> Result<Caller, &'static str> {
        if !self.server.lineup().is_ok_and(|now| now.models.starts_with(&batch.lineup.models)) {
            return Err("it was made for other models than this server has");
        }
        let caller = match &self.server.options.api_keys {
            Some(keys) => Caller::with_key(keys.all().iter().find(|key| key.owner() == batch.owner)),
            None => Caller::default(),
        };
        match caller.owner == batch.owner && caller.owner.is_empty() == self.server.options.api_keys.is_none() {
            true => Ok(Caller { is_background: true, ..caller }),
            false => Err("the API key that made it is not among this server's"),
        }
    }
}

/// A batch reads and writes its files without yielding, so it gets a thread of its own.
fn work_on(
    server: &Server,
    store: Arc<Store>,
    batch: Unfinished,
    caller: Caller,
    stop: CancellationToken,
) -> JoinHandle<()> {
    let Unfinished { id, lineup, .. } = batch;
    let (server, runtime) = (server.clone(), Handle::current());
    // Like a connection, it must have ended before the runtime does. Otherwise lines would fail for that, and count as done.
    let entered = server.workers.token();
    spawn_blocking(move || {
        let (key, began) = (caller.name.clone(), Instant::now());
        let answerer = LineAnswerer::new(server.clone(), caller, lineup.adapters);
        let work = async {
            match store.work_on(&id, &answerer, &unix_time).await {
                Ok(()) => {
                    tracing::info!(batch_id = id, key, ms = began.elapsed().as_millis() as u64, "a batch has ended")
                }
                Err(error) => {
                    tracing::warn!("{id} has stopped, and goes on in {RETRY_PAUSE:?}: {error}");
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        };
        runtime.block_on(stop.run_until_cancelled(work));
        drop(entered);
        server.batches.get().inspect(|batches| batches.notify());
    })
}
