use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};
use tailrace_wire::{Dialect, openai};

use super::describe;
use crate::{Served, Server};

fn card(server: &Server, served: &Served) -> Value {
    openai::model_card(served.name(), served.model.model(), server.started)
}

pub(super) fn list(server: &Server, models: &[Served]) -> Value {
    json!({"object": "list", "data": Vec::from_iter(models.iter().map(|served| card(server, served)))})
}

pub(super) async fn models(State(server): State<Server>) -> Response {
    describe(Dialect::OpenAi, server.models().map(|models| list(&server, models.all())))
}

pub(super) async fn model(State(server): State<Server>, Path(name): Path<String>) -> Response {
    describe(
        Dialect::OpenAi,
        server.models().and_then(|models| models.choose(Some(&name))).map(|served| card(&server, served)),
    )
}
