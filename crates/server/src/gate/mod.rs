//! What every request passes before its route: the check for web pages, the key, the limits on its body, and the log.

pub(crate) mod browsers;
mod key;
mod log;

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::FutureExt;
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::Dialect;
use tailrace_wire::sagemaker::RuntimeError;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use self::key::Proof;
pub use self::log::RequestLog;
use crate::body::{Budget, Share};
use crate::caller::Caller;
use crate::keys::Key;
use crate::{Server, body, page, spans};

/// Parsing less takes a few milliseconds at most.
const LARGE_BODY_BYTES: usize = 128 << 10;

/// Why a request was turned away before it came here, and with what status. It is told here, so that it is logged too.
#[derive(Clone)]
pub(crate) struct TurnedAway(pub Option<u16>, pub Error);

/// A load balancer has no key, and must get an answer however busy the server is.
pub(crate) fn is_health_check(method: &Method, path: &str) -> bool {
    matches!(path, "/ping" | "/health") || path == "/" && matches!(*method, Method::GET | Method::HEAD)
}

/// With the status to give it, where that is not its dialect's usual one.
type Denial = (Option<u16>, Error);

pub(crate) async fn pass(State(server): State<Server>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    // The chat page's own files hold nothing secret, and a browser must have them before it can ask for a key.
    let is_public = is_health_check(&head.method, head.uri.path()) || page::has_asset(head.uri.path());
    let mut record = log::Open::new(&head, if is_public { RequestLog::Off } else { server.options.request_log });
    let (open, path) = (server.open_requests.token(), head.uri.path().to_owned());

    let respond = async {
        if let Some(TurnedAway(status, error)) = head.extensions.remove() {
            body::decline(&head, body, &server.options).await;
            return Err((status, error));
        }
        match is_public {
            true => Ok(next.run(Request::from_parts(head, Body::empty())).await),
            false => admit(&server, head, body, &mut record, next).await,
        }
    };
    let response = AssertUnwindSafe(respond).catch_unwind().await.unwrap_or_else(|_| Err((None, Error::bug())));
    let mut response = response.unwrap_or_else(|(status, error)| refuse(&server, &path, status, &error));

    let headers = response.headers_mut();
    if let Ok(id) = HeaderValue::try_from(record.id()) {
        if path.starts_with("/endpoints/") || path.starts_with("/model/") {
            headers.insert("x-amzn-requestid", id.clone());
        } else if path.starts_with("/v1/messages") {
            headers.insert("request-id", id.clone());
        }
        headers.insert("x-request-id", id);
    }
    if server.is_stopping.load(Ordering::Relaxed) {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    record.follow(response, open)
}

fn denied(problem: &str) -> Denial {
    (Some(401), Error::new(ErrorKind::Denied, problem))
}

async fn admit(
    server: &Server,
    head: Parts,
    body: Body,
    record: &mut log::Open,
    next: Next,
) -> Result<Response, Denial> {
    let proof = match key::check(server.options.api_keys.as_ref(), &head) {
        Ok(proof) => proof,
        Err(problem) => {
            body::decline(&head, body, &server.options).await;
            return Err(denied(problem));
        }
    };
    if let Proof::Key(key) = &proof {
        record.saw_key(key.as_ref().and_then(|key| key.name.clone()));
    }
    let (key, (bytes, mut share)) = match proof {
        // A file goes to the disk as it comes, within limits of its own.
        Proof::Key(key) if head.method == Method::POST && head.uri.path() == "/v1/files" => {
            record.saw_length(&body);
            return Ok(next.run(identified(head, body, key.as_ref(), record)).await);
        }
        Proof::Key(key) => (key, read(server, &head, body, &server.body_budget).await?),
        Proof::Signature(signature) => {
            // Until its signature is checked anybody may have sent it, and so it must not crowd out those with a key.
            let (bytes, _unverified) = read(server, &head, body, &server.unverified_budget).await?;
            let key = signature.check(&head, &bytes).map_err(denied)?;
            record.saw_key(key.name.clone());
            (Some(key), (bytes, Share::of(&server.body_budget)))
        }
    };
    // The body counts against the budget for as long as the route may hold what it made of it.
    server.check_running().and_then(|()| share.hold_parsed(&bytes, &server.options)).map_err(|error| (None, error))?;
    record.saw_request(&bytes);
    let is_large = bytes.len() > LARGE_BODY_BYTES;
    let route = next.run(identified(head, bytes.into(), key.as_ref(), record));
    if is_large { begin_apart(route).await.map_err(|error| (None, error)) } else { Ok(route.await) }
}

async fn read(server: &Server, head: &Parts, body: Body, budget: &Budget) -> Result<(Vec<u8>, Share), Denial> {
    let mut share = Share::of(budget);
    match body::read(head, body, server.max_body_bytes(), &server.options, &mut share).await {
        Ok(bytes) => Ok((bytes, share)),
        // A gateway's own timeouts are 504.
        Err(error) => Err(((error.kind() == ErrorKind::TimedOut).then_some(408), error)),
    }
}

fn identified(mut head: Parts, body: Body, key: Option<&Key>, record: &log::Open) -> Request {
    let trace = spans::parent_in(&head.headers);
    head.extensions.insert(Caller { request_id: record.id().to_owned(), trace, ..Caller::with_key(key) });
    Request::from_parts(head, body)
}

/// A route parses its body before it first waits. For a large one that takes long enough to delay health checks, so
/// that much of the route runs on another thread.
async fn begin_apart(route: impl Future<Output = Response> + Send + 'static) -> Result<Response, Error> {
    static PARSING: Semaphore = Semaphore::const_new(2);
    let (permit, mut route) = (PARSING.acquire().await, Box::pin(route));
    let begun =
        spawn_blocking(move || (((&mut route).now_or_never(), route), permit).0).await.map_err(|_| Error::bug())?;
    match begun {
        (Some(response), _) => Ok(response),
        (None, rest) => Ok(rest.await),
    }
}

/// In the dialect of the route, with its usual status unless one is given.
fn refuse(server: &Server, path: &str, status: Option<u16>, error: &Error) -> Response {
    let dialect = match path.split('/').nth(1).unwrap_or_default() {
        "endpoints" if path.contains("/openai/v1/") => Dialect::OpenAi,
        "endpoints" => return refuse_as_aws(error),
        "" | "invocations" => server.default_dialect(),
        "generate" | "generate_stream" | "tokenize" | "info" => Dialect::Tgi,
        "embed" | "predict" | "rerank" => Dialect::Tei,
        "predictions" | "models" => Dialect::TorchServe,
        "model" => Dialect::Converse,
        _ if path.starts_with("/v1/messages") => Dialect::Messages,
        _ if path.starts_with("/v1/responses") => Dialect::Responses,
        _ => Dialect::OpenAi,
    };
    let mut response =
        body::whole(status.map_or_else(|| dialect.error(error), |it| dialect.error_with_status(error, it)));
    if status == Some(401) {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn refuse_as_aws(error: &Error) -> Response {
    let message = error.message();
    body::runtime_error(match error.kind() {
        ErrorKind::Denied => RuntimeError::named("AccessDeniedException", 403, message),
        ErrorKind::Overloaded => RuntimeError::named("ThrottlingException", 429, message),
        ErrorKind::TimedOut => RuntimeError::named("RequestTimeoutException", 408, message),
        ErrorKind::Failed => RuntimeError::named("InternalFailure", 500, message),
        ErrorKind::Unavailable => RuntimeError::unavailable(message),
        _ => RuntimeError::validation(message),
    })
}
