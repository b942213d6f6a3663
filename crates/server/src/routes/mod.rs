//! Every route, and what those that generate have in common.

mod container;
mod openai;
mod runtime;
mod tgi;
mod torchserve;

use std::future::ready;

use axum::Router;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::Value;
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::{Body, Dialect, Reply, Route};

use crate::exchange::{Exchange, Output, Refusal};
use crate::models::Models;
use crate::{Served, Server, body};

pub(crate) fn all() -> Router<Server> {
    let predict = || post(torchserve::predict).put(torchserve::predict);
    Router::new()
        .route("/ping", get(container::ping).post(container::ping))
        .route("/invocations", post(container::invocations))
        .route("/health", get(container::health))
        .route("/metrics", get(container::metrics))
        .route("/endpoints/{name}/invocations", post(runtime::invoke))
        .route("/endpoints/{name}/invocations-response-stream", post(runtime::invoke_with_response_stream))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/v1/chat/completions", generation(Route::Chat, Dialect::OpenAi))
        .route("/v1/completions", generation(Route::Completions, Dialect::OpenAi))
        .route("/", get(container::ping).post(container::invocations))
        .route("/generate", generation(Route::Generate, Dialect::Tgi))
        .route("/generate_stream", generation(Route::GenerateStream, Dialect::Tgi))
        .route("/info", get(tgi::info))
        .route("/tokenize", post(tgi::tokenize))
        .route("/predictions/{name}", predict())
        .route("/predictions/{name}/{version}", predict())
        .route("/predictions/{name}/{version}/{*route}", predict().get(torchserve::openai_models))
        .route("/models", get(torchserve::list))
        .route("/models/{name}", get(torchserve::describe))
        .route("/models/{name}/{version}", get(torchserve::describe))
        .route("/models/{name}/invoke", predict())
        .fallback(not_found)
}

/// A route with one dialect, whose body may name the model.
fn generation(route: Route, dialect: Dialect) -> MethodRouter<Server> {
    post(async move |State(server): State<Server>, head: Parts, bytes: Bytes| {
        let named = named_in(&head.uri);
        let respond = async {
            let (models, body) = receive(&server, route, &head, bytes).map_err(|error| (dialect, error))?;
            answer(models.choose(named.as_deref().or(body.model())).map_err(|error| (dialect, error))?, body, false)
                .await
        };
        respond.await.unwrap_or_else(refuse)
    })
}

fn named_in(uri: &Uri) -> Option<String> {
    let mut query = form_urlencoded::parse(uri.query()?.as_bytes());
    query.find(|(key, name)| key == "model_name" && !name.is_empty()).map(|(_, name)| name.into_owned())
}

fn receive<'a>(server: &'a Server, route: Route, head: &Parts, bytes: Bytes) -> Result<(&'a Models, Body), Error> {
    Ok((server.models()?, Body::parse(route, body::content_type(&head.headers), &bytes)?))
}

async fn answer(served: &Served, body: Body, always_stream: bool) -> Result<Response, Refusal> {
    let exchange = Exchange::begin(served, body, always_stream).await?;
    if !exchange.streams {
        return exchange.whole().await.map(body::whole);
    }
    let content_type = exchange.stream_content_type();
    let chunks = exchange.stream().filter_map(|output| {
        ready(match output {
            Output::Record(record) => Some(Ok(record)),
            Output::Failure { error, is_told } => (!is_told).then_some(Err(error)),
        })
    });
    Ok(body::streamed(content_type, chunks))
}

fn refuse((dialect, error): Refusal) -> Response {
    body::whole(dialect.error(&error))
}

fn describe(dialect: Dialect, description: Result<Value, Error>) -> Response {
    body::whole(description.map_or_else(|error| dialect.error(&error), |value| Reply::json(200, &value)))
}

async fn not_found(method: Method, uri: Uri) -> Response {
    let message = format!(
        "there is no route {method} {}; try POST /v1/chat/completions, /generate, /invocations or /endpoints/NAME/invocations",
        uri.path()
    );
    refuse((Dialect::OpenAi, Error::new(ErrorKind::NotFound, message)))
}
