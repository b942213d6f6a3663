//! Answers the lines of a batch, as the routes that they name would.

use std::rc::Rc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde_json::value::RawValue;
use tailrace_batch::{Answerer, LineRequest, Response};
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::{Body, Dialect, Reply, Route};

use crate::Server;
use crate::body::{Budget, Share};
use crate::caller::Caller;
use crate::exchange::{Exchange, Refusal};

/// The routes that a line may name, each with the dialect of its errors.
const ROUTES: [(&str, Route, Dialect); 7] = [
    ("/v1/chat/completions", Route::Chat, Dialect::OpenAi),
    ("/v1/responses", Route::Responses, Dialect::Responses),
    ("/v1/messages", Route::Messages, Dialect::Messages),
    ("/v1/completions", Route::Completions, Dialect::OpenAi),
    ("/v1/embeddings", Route::Embeddings, Dialect::OpenAi),
    ("/v1/rerank", Route::Rerank, Dialect::OpenAi),
    ("/v1/score", Route::Score, Dialect::OpenAi),
];
/// For a remote endpoint, whose batch is not known.
const REMOTE_LINES_AT_ONCE: usize = 16;
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(5))
    .without_max_times();

pub struct LineAnswerer {
    server: Server,
    caller: Caller,
    /// Those that the server had when the batch was made: each one's name, and where it came from.
    adapters: Vec<(String, String)>,
    /// Each line that has begun holds a clone.
    under_way: Rc<()>,
}

pub(crate) fn route_of(url: &str) -> Result<(Route, Dialect), Error> {
    let found = ROUTES.into_iter().find(|(known, ..)| *known == url);
    found.map(|(_, route, dialect)| (route, dialect)).ok_or_else(|| {
        let (url, known) = (String::from_iter(url.chars().take(100)), ROUTES.map(|(url, ..)| url).join(", "));
        Error::invalid(format!("a batch cannot call `{url}`; it can call {known}"))
    })
}

impl LineAnswerer {
    /// For a server that has no other callers, and so no reason to hold back.
    pub fn alone(server: Server) -> Self {
        Self::new(server, Caller::default(), Vec::new())
    }

    pub(crate) fn new(server: Server, caller: Caller, adapters: Vec<(String, String)>) -> Self {
        Self { server, caller, adapters, under_way: Rc::default() }
    }

    /// After a restart, an adapter that was loaded by a call is gone, and a lone model would answer to its name.
    fn check_adapter(&self, body: &Body) -> Result<(), Error> {
        let is_named = |(name, _): &&(String, String)| [body.model(), body.adapter()].contains(&Some(name.as_str()));
        match self.adapters.iter().find(is_named) {
            Some(wanted @ (name, place)) if !self.server.lineup()?.adapters.contains(wanted) => {
                let message = format!("it needs the adapter `{name}`; load that again from {place}");
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            _ => Ok(()),
        }
    }

    async fn try_once(&self, LineRequest { url, body }: &LineRequest, caller: &Caller) -> Result<Reply, Refusal> {
        let (route, dialect) = route_of(url).map_err(|error| (Dialect::OpenAi, error))?;
        let understand = || {
            let too_large = |_| Error::new(ErrorKind::TooLarge, "the body would take too much memory; shorten it");
            Share::of(&Budget::default())
                .hold_parsed(body.get().as_bytes(), &self.server.options)
                .map_err(too_large)?;
            let body = Body::parse(route, None, body.get().as_bytes())?.unstreamed();
            self.check_adapter(&body)?;
            Ok((self.server.models()?.for_call(body.model(), &Default::default(), &body)?, body))
        };
        let (choice, body) = understand().map_err(|error| (dialect, error))?;
        Exchange::begin(&self.server, caller, choice, body, false).await?.whole().await
    }

    async fn answer_in_time(&self, request: LineRequest, request_id: String) -> Result<Response, Error> {
        let _under_way = Rc::clone(&self.under_way);
        let (caller, mut pauses) = (Caller { request_id, ..self.caller.clone() }, BACKOFF.build());
        let reply = loop {
            match self.try_once(&request, &caller).await {
                Ok(reply) => break reply,
                Err((_, error)) if error.kind() == ErrorKind::Overloaded => {
                    tokio::time::sleep(pauses.next().ok_or(error)?).await;
                }
                // These are no fault of the line's, and every other line would fail alike.
                Err((_, error)) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied) => {
                    return Err(error);
                }
                Err((dialect, error)) => break dialect.error(&error),
            }
        };
        let body = serde_json::from_slice::<Box<RawValue>>(&reply.body).map_err(|_| Error::bug())?;
        Ok(Response { status_code: reply.status, request_id: caller.request_id, body })
    }
}

impl Answerer for LineAnswerer {
    /// A model in this process gets twice its batch, so that no place stands empty while a line is prepared. A remote
    /// endpoint cannot tell lines from live requests, so beside those it gets one line at a time.
    fn has_room(&self, num_open: usize) -> bool {
        let Ok(models) = self.server.models() else { return false };
        let num_begun = Rc::strong_count(&self.under_way) - 1;
        models.all().iter().all(|served| {
            let model = served.model.model();
            match model.max_batch.zip(model.max_requests) {
                Some((max_batch, max_requests)) => num_open < max_requests.min(2 * max_batch),
                None => {
                    num_open < REMOTE_LINES_AT_ONCE && served.model.health().is_ok_and(|it| it.running <= num_begun)
                }
            }
        })
    }

    fn answer(&self, request: LineRequest, request_id: String) -> LocalBoxFuture<'_, Result<Response, Error>> {
        self.answer_in_time(request, request_id).boxed_local()
    }
}
