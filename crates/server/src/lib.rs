//! The HTTP routes, over any [`Generate`](tailrace_core::Generate). The service needs no socket; [`Server::serve`] gives it one.

mod batches;
mod body;
mod caller;
mod exchange;
mod gate;
mod images;
mod keys;
mod lines;
mod metrics;
mod models;
mod page;
mod routes;
mod served;
mod socket;
mod spans;
mod truncation;
mod unknown_fields;
mod watch;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
pub use batches::Batches;
pub use gate::RequestLog;
pub use gate::browsers::OnLoopback;
pub use images::ImageHost;
pub use keys::ApiKeys;
pub use lines::LineAnswerer;
pub use served::{Archive, Served};
use tailrace_core::{Error, ErrorKind, Stats};
use tailrace_wire::{Dialect, Need};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::images::Fetcher;
use crate::models::Models;

/// SageMaker's own.
const BODY_BYTES: usize = 6 << 20;
/// Room for the largest image in base64.
const BODY_BYTES_WITH_IMAGES: usize = 48 << 20;
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);
/// A load balancer gets to see the failure, and a process that was only suspended gets to end its step.
const FAILURE_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Options {
    /// `None` is 6 MiB, or 48 MiB if a model may read images.
    pub max_body_bytes: Option<usize>,
    /// For a request's headers, and then for its body.
    pub read_timeout: Duration,
    pub api_keys: Option<ApiKeys>,
    pub request_log: RequestLog,
    /// Names for a server on loopback, beside `localhost`. `*` is any, here and below.
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
    /// Callers may load adapters from under these. With none, they can neither load nor unload any.
    pub adapter_folders: Vec<PathBuf>,
    /// The only hosts that images are fetched from.
    pub image_hosts: Vec<ImageHost>,
    // The rest are for `Server::serve`.
    pub max_connections: usize,
    pub grace: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_body_bytes: None,
            read_timeout: Duration::from_secs(30),
            api_keys: None,
            request_log: RequestLog::Off,
            max_connections: 4096,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            adapter_folders: Vec::new(),
            image_hosts: Vec::new(),
            // SageMaker kills a container 30 s after it asks it to stop.
            grace: Duration::from_secs(25),
        }
    }
}

/// It answers from the start, and says that it is not ready until it is given its models.
#[derive(Clone)]
pub struct Server {
    options: Arc<Options>,
    models: Arc<OnceLock<Models>>,
    images: Arc<Fetcher>,
    batches: Arc<OnceLock<Arc<Batches>>>,
    started: u64,
    body_budget: body::Budget,
    unverified_budget: body::Budget,
    open_requests: TaskTracker,
    connections: TaskTracker,
    /// The threads that work on batches.
    workers: TaskTracker,
    is_stopping: Arc<AtomicBool>,
    /// Ends every connection, whatever it is doing.
    cutting: CancellationToken,
}

impl Server {
    pub fn new(options: Options) -> Self {
        let options = Arc::new(options);
        Self {
            body_budget: body::Budget::default(),
            unverified_budget: body::Budget::default(),
            images: Arc::new(Fetcher::new(Arc::clone(&options))),
            options,
            models: Arc::default(),
            batches: Arc::default(),
            started: unix_time(),
            open_requests: TaskTracker::default(),
            connections: TaskTracker::default(),
            workers: TaskTracker::default(),
            is_stopping: Arc::default(),
            cutting: CancellationToken::new(),
        }
    }

    /// A request that names none goes to the first that can do what it asks.
    pub fn set_models(&self, models: Vec<Served>) -> Result<(), Error> {
        let models = Models::new(models)?;
        self.models.get_or_init(|| models);
        Ok(())
    }

    pub fn router(&self) -> Router {
        let gate = from_fn_with_state(self.clone(), gate::pass);
        let browsers = from_fn_with_state(self.clone(), gate::browsers::guard);
        routes::all().layer(DefaultBodyLimit::disable()).layer(gate).layer(browsers).with_state(self.clone())
    }

    /// Waits until a model has stopped for good, and says why.
    pub async fn failure(&self) -> Error {
        let failure = || self.models.get()?.health().err();
        loop {
            tokio::time::sleep(HEALTH_INTERVAL).await;
            if failure().is_some() {
                tokio::time::sleep(FAILURE_TIME).await;
                if let Some(error) = failure() {
                    return error;
                }
            }
        }
    }

    fn models(&self) -> Result<&Models, Error> {
        self.models.get().ok_or_else(|| Error::new(ErrorKind::Unavailable, "the model is still loading"))
    }

    fn max_body_bytes(&self) -> usize {
        let reads_images = || self.models.get().is_some_and(|it| it.able_to(Need::ReadImages).can(Need::ReadImages));
        self.options.max_body_bytes.unwrap_or_else(|| if reads_images() { BODY_BYTES_WITH_IMAGES } else { BODY_BYTES })
    }

    /// For a body that has not shown its own.
    fn default_dialect(&self) -> Dialect {
        self.models().map_or(Dialect::Tgi, |models| models.first().profile.dialect)
    }

    fn check_running(&self) -> Result<(), Error> {
        match self.is_stopping.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::Unavailable, "the server is stopping")),
            false => Ok(()),
        }
    }

    fn health(&self) -> Result<Stats, Error> {
        self.check_running().and_then(|()| self.models()?.health())
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
