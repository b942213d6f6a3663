//! TorchServe's predictions, and the reading half of its management API, on one port.

use std::borrow::Cow;
use std::collections::HashMap;

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::{Body, Dialect, Route};

use super::{answer, describe as reply, openai, refuse};
use crate::caller::Caller;
use crate::{Served, Server, body};

/// `name`, and perhaps `version` and `route`.
type Segments = HashMap<String, String>;

fn version(served: &Served) -> &str {
    served.archive.as_ref().map_or("1.0", |archive| &archive.version)
}

fn url(served: &Served) -> &str {
    served.archive.as_ref().map_or(&served.model.model().id, |archive| &archive.url)
}

/// An archive has brought its own name, and answers to no other here.
fn choose<'a>(server: &'a Server, path: &Segments) -> Result<&'a Served, Error> {
    let (models, name) = (server.models()?, path.get("name").map_or("", String::as_str));
    let served = models.choose(Some(name))?.served;
    match path.get("version").filter(|&asked| asked != version(served) && asked != "all") {
        _ if served.archive.is_some() && !served.has_name(name) && !served.has_adapter(name) => {
            Err(models.unknown(name))
        }
        Some(_) => Err(Error::new(
            ErrorKind::NotFound,
            format!("`{}` has only the version {}", served.name(), version(served)),
        )),
        None => Ok(served),
    }
}

fn no_such_route() -> Error {
    Error::new(
        ErrorKind::NotFound,
        "after a model's version come POST v1/completions, POST v1/chat/completions or GET v1/models",
    )
}

/// A form's field `data` or `body`, or else all that was sent.
fn input<'a>(content_type: &str, bytes: &'a [u8]) -> Cow<'a, [u8]> {
    let field = if content_type.starts_with("application/x-www-form-urlencoded") && bytes.starts_with(b"data=") {
        form_urlencoded::parse(bytes).next().map(|(_, value)| value.into_owned().into_bytes().into())
    } else if let Some((_, boundary)) =
        content_type.strip_prefix("multipart/form-data").and_then(|rest| rest.split_once("boundary="))
    {
        let boundary = format!("--{}", boundary.split(';').next().unwrap_or_default().trim_matches('"'));
        let mut parts =
            str::from_utf8(bytes).unwrap_or_default().split(&boundary).filter_map(|part| part.split_once("\r\n\r\n"));
        let data = parts.find(|(head, _)| [" name=\"data\"", " name=\"body\""].iter().any(|name| head.contains(name)));
        Some(data.and_then(|(_, value)| value.strip_suffix("\r\n")).unwrap_or_default().as_bytes().into())
    } else {
        None
    };
    field.unwrap_or(bytes.into())
}

pub(super) async fn predict(
    State(server): State<Server>,
    Path(path): Path<Segments>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    bytes: Bytes,
) -> Response {
    let understand = || {
        let content_type = body::content_type(&headers);
        let route = match path.get("route").map(String::as_str) {
            None => Route::Invocations,
            Some("v1/completions") => Route::Completions,
            Some("v1/chat/completions") => Route::Chat,
            Some(_) => return Err(no_such_route()),
        };
        // This checks the version, and an archive's name.
        choose(&server, &path)?;
        let body = Body::parse(route, content_type, &input(content_type.unwrap_or_default(), &bytes))?;
        Ok((server.models()?.for_call(path.get("name").map(String::as_str), &headers, &body)?, body))
    };
    let response = match understand() {
        Ok((choice, body)) => answer(&server, &caller, choice, body, false).await,
        Err(error) => Err((Dialect::TorchServe, error)),
    };
    response.unwrap_or_else(|(dialect, error)| {
        refuse((if dialect == Dialect::Text { Dialect::TorchServe } else { dialect }, error))
    })
}

pub(super) async fn openai_models(State(server): State<Server>, Path(path): Path<Segments>) -> Response {
    let served = if path.get("route").is_some_and(|route| route == "v1/models") {
        choose(&server, &path)
    } else {
        Err(no_such_route())
    };
    reply(Dialect::TorchServe, served.map(|served| openai::list(&server, std::slice::from_ref(served))))
}

pub(super) async fn list(State(server): State<Server>) -> Response {
    let entry = |served: &Served| json!({"modelName": served.name(), "modelUrl": url(served)});
    reply(
        Dialect::TorchServe,
        server.models().map(|models| json!({"models": Value::from_iter(models.all().iter().map(entry))})),
    )
}

pub(super) async fn describe(State(server): State<Server>, Path(path): Path<Segments>) -> Response {
    let description = choose(&server, &path).and_then(|served| {
        let (model, stats) = (served.model.model(), served.model.health()?);
        let room = model.max_requests.map(|most| most.saturating_sub(stats.running + stats.waiting));
        Ok(json!([{
            "modelName": served.name(),
            "modelVersion": version(served),
            "modelUrl": url(served),
            "runtime": "tailrace",
            "minWorkers": 1,
            "maxWorkers": 1,
            "batchSize": model.max_batch,
            "maxBatchDelay": 0,
            "responseTimeout": served.response_timeout.map(|timeout| timeout.as_secs()),
            "loadedAtStartup": true,
            "workers": [{"id": "0", "status": "READY", "pid": std::process::id(), "gpu": model.is_on_gpu}],
            "jobQueueStatus": {"remainingCapacity": room, "pendingRequests": stats.waiting},
        }]))
    });
    reply(Dialect::TorchServe, description)
}
