//! What SageMaker and a monitor ask of a container.

use axum::Extension;
use axum::extract::State;
use axum::http::header::VARY;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use bytes::Bytes;
use serde_json::json;
use tailrace_wire::{Dialect, Reply, Route};

use super::{answer, describe, named_in, receive, refuse};
use crate::caller::Caller;
use crate::models::{Models, routed_to};
use crate::{Served, Server, body, metrics, page};

pub(super) async fn ping(State(server): State<Server>) -> Response {
    describe(Dialect::Tgi, server.health().map(|_| json!({"status": "Healthy"})))
}

/// A browser gets the chat page, and anything else a health check.
pub(super) async fn root(server: State<Server>, headers: HeaderMap) -> Response {
    let mut response = if page::is_wanted(&headers) { page::index() } else { ping(server).await };
    response.headers_mut().append(VARY, HeaderValue::from_static("accept"));
    response
}

pub(super) async fn health(State(server): State<Server>) -> Response {
    let load = server.health().map(|stats| {
        json!({
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_blocks_used": stats.kv_blocks_used,
            "kv_blocks_total": stats.kv_blocks_total,
        })
    });
    describe(Dialect::OpenAi, load)
}

pub(super) async fn metrics(State(server): State<Server>) -> Response {
    let readings = server.models().map_or(&[][..], Models::all).iter().map(Served::reading).collect();
    body::whole(Reply::new(200, metrics::CONTENT_TYPE, metrics::write(readings)))
}

pub(super) async fn invocations(
    State(server): State<Server>,
    Extension(caller): Extension<Caller>,
    head: Parts,
    bytes: Bytes,
) -> Response {
    // SageMaker does not promise this header, so it is only ever a reason to stream.
    let api = head.headers.get("x-amzn-sagemaker-forwarded-api");
    let is_streaming_call = api.is_some_and(|api| api == "InvokeEndpointWithResponseStream");
    let named = named_in(&head.uri);
    let respond = async {
        let unread = |error| (server.default_dialect(), error);
        let (models, body) = receive(&server, Route::Invocations, &head, bytes).map_err(unread)?;
        // SageMaker has checked the component's name, and a lone model is not told what its own is called.
        let routed = routed_to(&head.headers).filter(|name| models.all().len() > 1 || models.holder_of(name).is_some());
        let name = routed.or(named.as_deref()).or(body.model().filter(|_| models.has_several()));
        let choice = models.for_call(name, &head.headers, &body).map_err(unread)?;
        answer(&server, &caller, choice, body, is_streaming_call).await
    };
    respond.await.unwrap_or_else(refuse)
}
