//! Between HTTP messages and bytes.

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::Reply;

/// How much of an oversized body is read and dropped. Most clients look at the reply only once they have sent it all.
const DISCARDED_BYTES: usize = 64 << 20;

pub(crate) async fn read(body: Body, limit: usize) -> Result<Vec<u8>, Error> {
    let (mut chunks, mut bytes, mut len) = (body.into_data_stream(), Vec::new(), 0);
    while len <= limit.saturating_add(DISCARDED_BYTES)
        && let Some(chunk) = chunks.next().await
    {
        let chunk =
            chunk.map_err(|error| Error::new(ErrorKind::Malformed, format!("the body could not be read: {error}")))?;
        len += chunk.len();
        if len <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    if len > limit {
        return Err(Error::new(
            ErrorKind::TooLarge,
            format!("the body is over the limit of {limit} bytes; shorten it or raise --max-body"),
        ));
    }
    Ok(bytes)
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
