//! Between HTTP messages and bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, EXPECT, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::Reply;
use tailrace_wire::sagemaker::RuntimeError;
use tokio::time::timeout;

use crate::{BODY_BYTES, Options};

/// How much of a refused body is read and dropped. Most clients look at the reply only once they have sent it all.
const DISCARDED_BYTES: usize = 64 << 20;
/// All the bodies that are held may take as much memory as so many of the largest that have no images.
const BUDGET_BODIES: usize = 64;

/// The memory that all the bodies that are held take.
pub(crate) type Budget = Arc<AtomicUsize>;

/// One body's, until it is dropped.
pub(crate) struct Share {
    budget: Budget,
    bytes: usize,
}

impl Share {
    pub fn of(budget: &Budget) -> Self {
        Self { budget: Arc::clone(budget), bytes: 0 }
    }

    pub fn grow(&mut self, bytes: usize, options: &Options) -> Result<(), Error> {
        self.bytes += bytes;
        if self.budget.fetch_add(bytes, Ordering::Relaxed) + bytes
            <= options.max_body_bytes.unwrap_or(BODY_BYTES).saturating_mul(BUDGET_BODIES)
        {
            return Ok(());
        }
        let message = format!("the open requests' bodies take {BUDGET_BODIES} times --max-body of memory; retry");
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    /// Parsed, each JSON value takes far more than its text can. Every one but the first follows one of these bytes.
    pub fn hold_parsed(&mut self, body: &[u8], options: &Options) -> Result<(), Error> {
        let values = body.iter().filter(|byte| matches!(byte, b',' | b':' | b'[')).count().min(body.len() / 2);
        self.grow((body.len() + values * size_of::<Value>()).saturating_sub(self.bytes), options)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

pub(crate) async fn read(
    head: &Parts,
    body: Body,
    limit: usize,
    options: &Options,
    share: &mut Share,
) -> Result<Vec<u8>, Error> {
    let read_timeout = options.read_timeout;
    let too_large = || {
        Error::new(
            ErrorKind::TooLarge,
            format!("the body is over the limit of {limit} bytes; shorten it or raise --max-body"),
        )
    };
    if body.size_hint().lower() > limit as u64 {
        decline(head, body, options).await;
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let gather = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk
                .map_err(|error| Error::new(ErrorKind::Malformed, format!("the body could not be read: {error}")))?;
            if bytes.len() + chunk.len() > limit {
                return Err(too_large());
            }
            share.grow(chunk.len(), options)?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    let gathered = timeout(read_timeout, gather).await.map_err(|_| {
        Error::new(
            ErrorKind::TimedOut,
            format!("the body took over {read_timeout:?}; send it sooner, or raise --read-timeout"),
        )
    })?;
    if gathered.is_err() {
        *share = Share::of(&share.budget);
        discard(chunks, options).await;
    }
    gathered
}

/// For a request that is refused before its body is read. A client that asked first is never told to send it.
pub(crate) async fn decline(head: &Parts, body: Body, options: &Options) {
    if !head.headers.contains_key(EXPECT) && body.size_hint().lower() <= DISCARDED_BYTES as u64 {
        discard(body.into_data_stream(), options).await;
    }
}

pub(crate) async fn discard(mut chunks: BodyDataStream, options: &Options) {
    let mut len = 0;
    let drain = async {
        while len <= DISCARDED_BYTES
            && let Some(Ok(chunk)) = chunks.next().await
        {
            len += chunk.len();
        }
    };
    _ = timeout(options.read_timeout, drain).await;
}

pub(crate) fn content_type(headers: &HeaderMap) -> Option<&str> {
    headers.get(CONTENT_TYPE)?.to_str().ok()
}

pub(crate) fn whole(reply: Reply) -> Response {
    let status = StatusCode::from_u16(reply.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = (status, [(CONTENT_TYPE, reply.content_type)], reply.body).into_response();
    let headers = reply
        .headers
        .into_iter()
        .filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?)));
    response.headers_mut().extend(headers);
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(crate) fn runtime_error(error: RuntimeError) -> Response {
    let mut response = whole(error.reply);
    response.headers_mut().insert("x-amzn-errortype", HeaderValue::from_static(error.error_type));
    response
}

/// An error breaks the connection, so that the client cannot take what it has for the whole.
pub(crate) fn streamed(
    content_type: &'static str,
    chunks: impl Stream<Item = Result<Bytes, Error>> + Send + 'static,
) -> Response {
    // hyper drops what it has not sent yet when it meets an error, and sends it when it has to wait.
    let chunks = chunks.then(async |chunk| {
        if chunk.is_err() {
            tokio::task::yield_now().await;
        }
        chunk
    });
    let no_buffering = [("x-accel-buffering", "no")];
    ([(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-cache")], no_buffering, Body::from_stream(chunks))
        .into_response()
}
