//! What SageMaker and a monitor ask of a container.

use axum::extract::State;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use serde_json::json;
use tailrace_wire::{Dialect, Reply, Route};

use super::{answer, describe, named_in, receive, refuse};
use crate::models::Models;
use crate::{Server, body, prometheus};

pub(super) async fn ping(State(server): State<Server>) -> Response {
    describe(Dialect::Tgi, server.health().map(|_| json!({"status": "Healthy"})))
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
    let text = prometheus::write(server.models().map_or(&[], Models::all));
    body::whole(Reply::new(200, prometheus::CONTENT_TYPE, text))
}

pub(super) async fn invocations(State(server): State<Server>, head: Parts, bytes: Bytes) -> Response {
    // SageMaker does not promise this header, so it is only ever a reason to stream.
    let api = head.headers.get("x-amzn-sagemaker-forwarded-api");
    let is_streaming_call = api.is_some_and(|api| api == "InvokeEndpointWithResponseStream");
    let named = named_in(&head.uri);
    let respond = async {
        let unread = |error| (server.default_dialect(), error);
        let (models, body) = receive(&server, Route::Invocations, &head, bytes).map_err(unread)?;
        let routed = models.routed(&head.headers, body.model().filter(|_| named.is_none())).transpose();
        answer(routed.unwrap_or_else(|| models.choose(named.as_deref())).map_err(unread)?, body, is_streaming_call)
            .await
    };
    respond.await.unwrap_or_else(refuse)
}
