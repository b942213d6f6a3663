//! The HTTP routes, over any [`Generate`]. The service needs no socket; [`Server::serve`] gives it one.

mod body;
mod exchange;
mod routes;
mod runtime;

use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use tailrace_core::{Error, ErrorKind, Generate};
use tailrace_wire::Context;
use tokio::net::TcpListener;

#[derive(Clone, Debug)]
pub struct Options {
    /// The model's and the endpoint's name. With `None`, any name is accepted.
    pub name: Option<String>,
    pub max_body_bytes: usize,
}

/// It answers from the start, and says that it is not ready until it is given its model.
#[derive(Clone)]
pub struct Server {
    options: Arc<Options>,
    model: Arc<OnceLock<Arc<dyn Generate>>>,
    started: u64,
}

impl Server {
    pub fn new(options: Options) -> Self {
        Self { options: Arc::new(options), model: Arc::default(), started: unix_time() }
    }

    pub fn set_model(&self, model: Arc<dyn Generate>) {
        self.model.get_or_init(|| model);
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/ping", get(routes::ping).post(routes::ping))
            .route("/invocations", post(routes::invocations))
            .route("/endpoints/{name}/invocations", post(runtime::invoke))
            .route("/endpoints/{name}/invocations-response-stream", post(runtime::invoke_with_response_stream))
            .route("/health", get(routes::health))
            .route("/v1/models", get(routes::models))
            .route("/v1/models/{*name}", get(routes::model))
            .route("/v1/chat/completions", post(routes::chat))
            .route("/v1/completions", post(routes::completions))
            .fallback(routes::not_found)
            .with_state(self.clone())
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

    fn model(&self) -> Result<&dyn Generate, Error> {
        self.model
            .get()
            .map(Arc::as_ref)
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "the model is still loading"))
    }

    fn name<'a>(&'a self, model: &'a dyn Generate) -> &'a str {
        self.options.name.as_deref().unwrap_or(&model.model().id)
    }

    fn answers_to(&self, name: &str) -> bool {
        self.options.name.as_ref().is_none_or(|own| own == name)
    }

    fn context<'a>(&'a self, model: &'a dyn Generate, always_stream: bool) -> Context<'a> {
        Context { model: self.name(model), now: unix_time(), always_stream, classifies: model.model().is_classifier }
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
