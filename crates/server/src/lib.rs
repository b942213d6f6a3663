//! The HTTP routes, over any [`Generate`](tailrace_core::Generate). The service needs no socket; [`Server::serve`] gives it one.

mod body;
mod exchange;
mod metrics;
mod models;
mod routes;

use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::serve::ListenerExt;
pub use models::{Archive, Served};
use tailrace_core::{Error, ErrorKind};
use tokio::net::TcpListener;

use crate::models::Models;

#[derive(Clone, Debug)]
pub struct Options {
    pub max_body_bytes: usize,
}

/// It answers from the start, and says that it is not ready until it is given its models.
#[derive(Clone)]
pub struct Server {
    options: Arc<Options>,
    models: Arc<OnceLock<Models>>,
    started: u64,
}

impl Server {
    pub fn new(options: Options) -> Self {
        Self { options: Arc::new(options), models: Arc::default(), started: unix_time() }
    }

    /// The first one answers the requests that name none.
    pub fn set_models(&self, models: Vec<Served>) -> Result<(), Error> {
        let models = Models::new(models)?;
        self.models.get_or_init(|| models);
        Ok(())
    }

    pub fn router(&self) -> Router {
        routes::all().with_state(self.clone())
    }

    /// Serves until `shutdown`, then until the open requests are done.
    pub async fn serve(
        &self,
        listener: TcpListener,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> std::io::Result<()> {
        // Otherwise a token would wait for the acknowledgement of the one before it.
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        axum::serve(listener, self.router()).with_graceful_shutdown(shutdown).await
    }

    fn models(&self) -> Result<&Models, Error> {
        self.models.get().ok_or_else(|| Error::new(ErrorKind::Unavailable, "the model is still loading"))
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
