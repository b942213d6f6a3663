//! `/tokenize`, with TGI's body or vLLM's, and `/detokenize`.

use std::fmt::Write;

use axum::extract::State;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use serde_json::json;
use tailrace_core::{Error, PromptToken, Request, TokenSpan};
use tailrace_wire::{Body, Dialect, Reply, Route};
use tokio::task::spawn_blocking;

use super::{receive_for_model, refuse};
use crate::body::Share;
use crate::{Served, Server, body};

pub(super) async fn tokenize(State(server): State<Server>, head: Parts, bytes: Bytes) -> Response {
    let reply = match receive_for_model(&server, Route::Tokenizer, &head, bytes) {
        Ok((choice, body)) if !body.has("inputs") && (body.has("prompt") || body.has("messages")) => {
            as_vllm(&server, choice.served, body).await.map_err(|error| (Dialect::OpenAi, error))
        }
        Ok((choice, body)) => as_tgi(choice.served, body).await.map_err(|error| (Dialect::Tgi, error)),
        Err(error) => Err((Dialect::Tgi, error)),
    };
    reply.map_or_else(refuse, body::whole)
}

pub(super) async fn detokenize(State(server): State<Server>, head: Parts, bytes: Bytes) -> Response {
    let text = async {
        let (choice, body) = receive_for_model(&server, Route::Tokenizer, &head, bytes)?;
        choice.served.model.detokenize(body.read_detokenize()?).await
    };
    super::describe(Dialect::OpenAi, text.await.map(|text| json!({"prompt": text})))
}

pub(super) async fn prompt_tokens(
    server: &Server,
    served: &Served,
    mut request: Request,
) -> Result<Vec<PromptToken>, Error> {
    let mut share = Share::of(&server.body_budget);
    server.images.fetch_all(std::slice::from_mut(&mut request), served, &mut share).await?;
    served.model.prompt_tokens(request).await
}

async fn as_vllm(server: &Server, served: &Served, body: Body) -> Result<Reply, Error> {
    let (request, writer) = body.read_tokenize()?;
    drop(body);
    let (tokens, context) = (prompt_tokens(server, served, request).await?, served.model.model().context);
    // There may be a million.
    spawn_blocking(move || writer.write(&tokens, context)).await.map_err(|_| Error::bug())
}

async fn as_tgi(served: &Served, body: Body) -> Result<Reply, Error> {
    let text = body.inputs()?.to_owned();
    drop(body);
    let spans = served.model.tokenize(text.clone()).await?;
    let list = spawn_blocking(move || spell_out(&text, spans)).await.map_err(|_| Error::bug())?;
    Ok(Reply::new(200, "application/json", list))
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
