//! The container contract and the OpenAI routes.

use std::future::ready;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tailrace_core::{Error, ErrorKind, Generate};
use tailrace_wire::{Call, Context, Dialect, Reply, openai, read_invocation};

use crate::exchange::{Exchange, Output};
use crate::{Server, body};

pub(crate) async fn ping(State(server): State<Server>) -> Response {
    match server.model().and_then(Generate::health) {
        Ok(_) => StatusCode::OK.into_response(),
        Err(error) => body::whole(Dialect::Tgi.error(&error)),
    }
}

pub(crate) async fn invocations(State(server): State<Server>, headers: HeaderMap, body: Body) -> Response {
    let respond = async {
        let unread = |error| Dialect::Tgi.error(&error);
        let bytes = body::read(body, server.options.max_body_bytes).await.map_err(unread)?;
        let model = server.model().map_err(unread)?;
        // SageMaker does not promise this header, so it is only ever a reason to stream.
        let is_streaming_call =
            headers.get("x-amzn-sagemaker-forwarded-api").is_some_and(|api| api == "InvokeEndpointWithResponseStream");
        let call = read_invocation(body::content_type(&headers), &bytes, server.context(model, is_streaming_call));
        answer(model, call.map_err(|(dialect, error)| dialect.error(&error))?).await
    };
    respond.await.unwrap_or_else(body::whole)
}

pub(crate) async fn chat(State(server): State<Server>, body: Body) -> Response {
    openai_call(&server, body, openai::read_chat).await.unwrap_or_else(body::whole)
}

pub(crate) async fn completions(State(server): State<Server>, body: Body) -> Response {
    openai_call(&server, body, openai::read_completion).await.unwrap_or_else(body::whole)
}

async fn openai_call(
    server: &Server,
    body: Body,
    read: fn(&[u8], Context<'_>) -> Result<Call, Error>,
) -> Result<Response, Reply> {
    let understand = async {
        let bytes = body::read(body, server.options.max_body_bytes).await?;
        let model = server.model()?;
        let call = read(&bytes, server.context(model, false))?;
        call.model.as_deref().map_or(Ok(()), |name| check_name(server, model, name))?;
        Ok((model, call))
    };
    let (model, call) = understand.await.map_err(|error| Dialect::OpenAi.error(&error))?;
    answer(model, call).await
}

async fn answer(model: &dyn Generate, call: Call) -> Result<Response, Reply> {
    let streams = call.stream;
    let exchange = Exchange::begin(model, call).await?;
    if !streams {
        return exchange.whole().await.map(body::whole);
    }
    let content_type = exchange.dialect().stream_content_type();
    let chunks = exchange.stream().filter_map(|output| {
        ready(match output {
            Output::Record(record) => Some(Ok(record)),
            Output::Failure { error, is_told } => (!is_told).then_some(Err(error)),
        })
    });
    Ok(body::streamed(content_type, chunks))
}

fn check_name(server: &Server, model: &dyn Generate, name: &str) -> Result<(), Error> {
    if server.answers_to(name) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::NotFound,
        format!("the model `{name}` does not exist; this server has `{}`", server.name(model)),
    ))
}

fn describe(server: &Server, description: impl FnOnce(&dyn Generate) -> Result<Value, Error>) -> Response {
    body::whole(match server.model().and_then(description) {
        Ok(value) => Reply::json(200, &value),
        Err(error) => Dialect::OpenAi.error(&error),
    })
}

pub(crate) async fn health(State(server): State<Server>) -> Response {
    describe(&server, |model| {
        let stats = model.health()?;
        Ok(json!({
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_blocks_used": stats.kv_blocks_used,
            "kv_blocks_total": stats.kv_blocks_total,
        }))
    })
}

fn card(server: &Server, model: &dyn Generate) -> Value {
    openai::model_card(server.name(model), model.model(), server.started)
}

pub(crate) async fn models(State(server): State<Server>) -> Response {
    describe(&server, |model| Ok(json!({"object": "list", "data": [card(&server, model)]})))
}

pub(crate) async fn model(State(server): State<Server>, Path(name): Path<String>) -> Response {
    describe(&server, |model| check_name(&server, model, &name).map(|()| card(&server, model)))
}

pub(crate) async fn not_found(method: Method, uri: Uri) -> Response {
    let message = format!(
        "there is no route {method} {}; try POST /v1/chat/completions, /v1/completions, /invocations or /endpoints/NAME/invocations",
        uri.path()
    );
    body::whole(Dialect::OpenAi.error(&Error::new(ErrorKind::NotFound, message)))
}
