use std::fmt::Write;

use axum::extract::State;
use axum::http::Uri;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use serde_json::json;
use tailrace_core::{Error, MAX_STOP_STRINGS, TokenSpan};
use tailrace_wire::{Dialect, MAX_ANSWERS, Reply, Route};
use tokio::task::spawn_blocking;

use super::{describe, named_in, receive};
use crate::{Server, body};

pub(super) async fn info(State(server): State<Server>, uri: Uri) -> Response {
    let info = server.models().and_then(|models| models.choose(named_in(&uri).as_deref())).map(|served| {
        let (name, model) = (served.name(), served.model.model());
        json!({
            "model_id": name,
            "model_sha": null,
            "model_pipeline_tag": if model.is_classifier { "text-classification" } else { "text-generation" },
            "max_concurrent_requests": model.max_requests,
            "max_best_of": MAX_ANSWERS,
            "max_stop_sequences": MAX_STOP_STRINGS,
            "max_input_tokens": model.context.map(|context| context - 1),
            "max_total_tokens": model.context,
            "validation_workers": std::thread::available_parallelism().map_or(1, usize::from),
            "max_client_batch_size": MAX_ANSWERS,
            "tensor_parallel": model.tensor_parallel,
            "router": "tailrace",
            "version": env!("CARGO_PKG_VERSION"),
            "sha": null,
            "docker_label": null,
        })
    });
    describe(Dialect::Tgi, info)
}

pub(super) async fn tokenize(State(server): State<Server>, head: Parts, bytes: Bytes) -> Response {
    let named = named_in(&head.uri);
    let tokens = async {
        let (models, body) = receive(&server, Route::Generate, &head, bytes)?;
        let (model, text) = (&models.choose(named.as_deref().or(body.model()))?.model, body.inputs()?.to_owned());
        drop(body);
        let spans = model.tokenize(text.clone()).await?;
        // There may be a million.
        spawn_blocking(move || spell_out(&text, spans)).await.map_err(|_| Error::bug())
    };
    body::whole(
        tokens.await.map_or_else(|error| Dialect::Tgi.error(&error), |list| Reply::new(200, "application/json", list)),
    )
}

fn spell_out(text: &str, spans: Vec<TokenSpan>) -> String {
    let mut list = "[".to_owned();
    for (index, TokenSpan { id, bytes, .. }) in spans.into_iter().enumerate() {
        let spelled = String::from_utf8_lossy(text.as_bytes().get(bytes.clone()).unwrap_or_default());
        let token = json!({"id": id, "text": spelled, "start": bytes.start, "stop": bytes.end});
        _ = write!(list, "{}{token}", if index == 0 { "" } else { "," });
    }
    list + "]"
}
