use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use serde_json::json;
use tailrace_core::MAX_STOP_STRINGS;
use tailrace_wire::{Dialect, MAX_ANSWERS, MAX_TEXTS};

use super::{describe, named_in};
use crate::Server;
use crate::models::Choice;

pub(super) async fn info(State(server): State<Server>, uri: Uri) -> Response {
    let info =
        server.models().and_then(|models| models.choose(named_in(&uri).as_deref())).map(|Choice { served, .. }| {
            let (name, model) = (served.name(), served.model.model());
            let (task, max_inputs) = match model.is_classifier {
                _ if served.embeds() => ("feature-extraction", MAX_TEXTS),
                true => ("text-classification", MAX_ANSWERS),
                false => ("text-generation", MAX_ANSWERS),
            };
            json!({
                "model_id": name,
                "model_sha": null,
                "model_pipeline_tag": task,
                "max_concurrent_requests": model.max_requests,
                "max_best_of": MAX_ANSWERS,
                "max_stop_sequences": MAX_STOP_STRINGS,
                "max_input_tokens": model.context.map(|context| context - 1),
                "max_total_tokens": model.context,
                "validation_workers": std::thread::available_parallelism().map_or(1, usize::from),
                "max_client_batch_size": max_inputs,
                "device": model.device,
                "model_device_type": model.device_type(),
                "tensor_parallel": model.tensor_parallel,
                "router": "tailrace",
                "version": env!("CARGO_PKG_VERSION"),
                "sha": null,
                "docker_label": null,
            })
        });
    describe(Dialect::Tgi, info)
}
