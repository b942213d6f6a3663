//! The HTTP routes, over any [`Generate`](tailrace_core::Generate). The service needs no socket; [`Server::serve`] gives it one.

mod body;
mod exchange;
mod gate;
mod metrics;
mod models;
mod prometheus;
mod routes;
mod socket;
mod tally;
mod unknown_fields;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
pub use gate::browsers::OnLoopback;
pub use gate::{ApiKey, Log, Record};
pub use models::{Archive, Served};
use tailrace_core::{Error, ErrorKind, Stats};
use tailrace_wire::Dialect;
use tokio_util::sync::CancellationToken;

use crate::models::Models;
use crate::tally::Tally;

const HEALTH_INTERVAL: Duration = Duration::from_millis(250);
/// A load balancer gets to see the failure, and a process that was only suspended gets to end its step.
const FAILURE_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Options {
    pub max_body_bytes: usize,
    /// For a request's headers, and then for its body.
    pub read_timeout: Duration,
    pub api_key: Option<ApiKey>,
    pub log: Option<Log>,
    /// Names for a server on loopback, beside `localhost`. `*` is any, here and below.
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
    // The rest are for `Server::serve`.
    pub max_connections: usize,
    pub grace: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            // SageMaker's own.
            max_body_bytes: 6 << 20,
            read_timeout: Duration::from_secs(30),
            api_key: None,
            log: None,
            max_connections: 4096,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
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
    started: u64,
    body_budget: body::Budget,
    unverified_budget: body::Budget,
    open_requests: Tally,
    connections: Tally,
    is_stopping: Arc<AtomicBool>,
    /// Ends every connection, whatever it is doing.
    cutting: CancellationToken,
}

impl Server {
    pub fn new(options: Options) -> Self {
        Self {
            body_budget: body::Budget::default(),
            unverified_budget: body::Budget::default(),
            options: Arc::new(options),
            models: Arc::default(),
            started: unix_time(),
            open_requests: Tally::default(),
            connections: Tally::default(),
            is_stopping: Arc::default(),
            cutting: CancellationToken::new(),
        }
    }

    /// The first one answers the requests that name none.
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
