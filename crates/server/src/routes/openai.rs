use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};
use tailrace_wire::{Dialect, Need, openai};

use super::describe;
use crate::models::Choice;
use crate::{Served, Server};

/// The model's own card, and then those of its adapters.
fn cards(server: &Server, served: &Served) -> Vec<Value> {
    let mut base = openai::model_card(served.name(), served.model.model(), server.started);
    base["capabilities"] = capabilities(served).into();
    let adapters = served.adapters().into_iter().map(|(name, root)| openai::adapter_card(&name, &root, &base));
    std::iter::once(base.clone()).chain(adapters).collect()
}

/// The chat page offers only what can chat.
fn capabilities(served: &Served) -> Vec<&'static str> {
    let all = [
        ("completion", served.can(Need::Generate)),
        ("chat", served.can_chat()),
        ("images", served.can(Need::ReadImages)),
        ("embed", served.can(Need::Embed)),
        ("rerank", served.can(Need::Rerank)),
        ("classify", served.can(Need::Classify)),
    ];
    all.into_iter().filter_map(|(name, can)| can.then_some(name)).collect()
}

pub(super) fn list(server: &Server, models: &[Served]) -> Value {
    json!({"object": "list", "data": Vec::from_iter(models.iter().flat_map(|served| cards(server, served)))})
}

pub(super) async fn models(State(server): State<Server>) -> Response {
    describe(Dialect::OpenAi, server.models().map(|models| list(&server, models.all())))
}

pub(super) async fn model(State(server): State<Server>, Path(name): Path<String>) -> Response {
    let card = server.models().and_then(|models| {
        let Choice { served, adapter } = models.choose(Some(&name))?;
        let id = adapter.as_deref().unwrap_or(served.name());
        cards(&server, served).into_iter().find(|card| card["id"] == id).ok_or_else(|| models.unknown(&name))
    });
    describe(Dialect::OpenAi, card)
}
