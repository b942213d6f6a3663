//! What Responses, Messages and Converse have beside a plain route that asks a model.

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use bytes::Bytes;
use serde_json::json;
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::{Dialect, Route};

use super::tokenizer::prompt_tokens;
use super::{answer, describe, receive, receive_for_model, refuse};
use crate::Server;
use crate::caller::Caller;

pub(super) async fn responses_input_tokens(State(server): State<Server>, head: Parts, bytes: Bytes) -> Response {
    let count = count(&server, Route::Responses, &head, bytes).await;
    describe(Dialect::Responses, count.map(|count| json!({"object": "response.input_tokens", "input_tokens": count})))
}

pub(super) async fn messages_count_tokens(State(server): State<Server>, head: Parts, bytes: Bytes) -> Response {
    let count = count(&server, Route::Messages, &head, bytes).await;
    describe(Dialect::Messages, count.map(|count| json!({"input_tokens": count})))
}

async fn count(server: &Server, route: Route, head: &Parts, bytes: Bytes) -> Result<usize, Error> {
    let (choice, body) = receive_for_model(server, route, head, bytes)?;
    let mut request = body.read_to_count()?;
    drop(body);
    request.validate()?;
    head.extensions.get::<Caller>().map_or(Ok(()), |caller| caller.apply_to(&mut request))?;
    Ok(prompt_tokens(server, choice.served, request).await?.len())
}

pub(super) async fn stored_response() -> Response {
    let message = "this server stores no responses; keep the reply, and send the whole conversation as `input`";
    refuse((Dialect::Responses, Error::new(ErrorKind::NotFound, message)))
}

/// Bedrock's path names the model.
pub(super) fn converse(route: Route) -> MethodRouter<Server> {
    post(
        async move |State(server): State<Server>,
                    Path(name): Path<String>,
                    Extension(caller),
                    head: Parts,
                    bytes: Bytes| {
            let understand = || {
                let (models, body) = receive(&server, route, &head, bytes)?;
                Ok((models.for_call(Some(&name), &head.headers, &body)?, body))
            };
            match understand() {
                Ok((choice, body)) => answer(&server, &caller, choice, body, false).await.unwrap_or_else(refuse),
                Err(error) => refuse((Dialect::Converse, error)),
            }
        },
    )
}
