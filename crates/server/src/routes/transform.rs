//! The container's part in a batch transform: its preferred settings, and bodies of several records.

use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use serde_json::json;
use tailrace_core::Error;
use tailrace_wire::{Reply, check_json};

use super::receive_invocation;
use super::runtime::gathered;
use crate::caller::Caller;
use crate::exchange::{Exchange, Refusal};
use crate::{Server, body};

const JSON_LINES: [&str; 3] = ["application/jsonlines", "application/jsonl", "application/x-ndjson"];
/// SageMaker allows 100 MB in flight, which is so many payloads of its default size.
const RECORDS_AT_ONCE: usize = 16;
const PAYLOAD_MB: usize = 6;
const MAX_REPLY_MB: usize = 100;

/// A record in each request, since megabytes of prompts would outlast a request's ten minutes.
pub(super) async fn execution_parameters() -> Response {
    let parameters = json!({
        "MaxConcurrentTransforms": RECORDS_AT_ONCE,
        "BatchStrategy": "SINGLE_RECORD",
        "MaxPayloadInMB": PAYLOAD_MB,
    });
    body::whole(Reply::json(200, &parameters))
}

/// The lines of a body that is labelled as JSON Lines, unless it is one JSON value.
pub(super) fn records<'a>(headers: &HeaderMap, bytes: &'a Bytes) -> Option<impl Iterator<Item = Bytes> + use<'a>> {
    let media_type = body::content_type(headers)?.split(';').next()?.trim();
    let is_labelled = JSON_LINES.iter().any(|known| known.eq_ignore_ascii_case(media_type));
    let lines = bytes.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
    let has_records = is_labelled && lines.clone().next().is_some() && check_json(bytes).is_err();
    has_records.then(|| lines.map(|line| bytes.slice_ref(line)))
}

/// A line for each record, in their order. SageMaker pairs them by position, so one that fails fails all.
pub(super) async fn answer_each(
    server: &Server,
    caller: &Caller,
    head: &Parts,
    records: impl Iterator<Item = Bytes> + Send,
) -> Result<Response, Refusal> {
    let (mut records, mut answers, mut lines) = (records.zip(1..), FuturesOrdered::new(), Vec::new());
    loop {
        for (record, number) in records.by_ref().take(RECORDS_AT_ONCE - answers.len()) {
            answers.push_back(answer_one(server, caller, head, record, number));
        }
        let Some(line) = answers.next().await else { return Ok(body::whole(Reply::new(200, JSON_LINES[0], lines))) };
        lines.extend(line?);
        if lines.len() > MAX_REPLY_MB << 20 {
            let message = format!("the answers are over the limit of {MAX_REPLY_MB} MiB; send fewer records at once");
            return Err((server.default_dialect(), Error::invalid(message)));
        }
    }
}

async fn answer_one(
    server: &Server,
    caller: &Caller,
    head: &Parts,
    record: Bytes,
    number: usize,
) -> Result<Vec<u8>, Refusal> {
    let exchange = async {
        // A comment or a title would otherwise be answered, as a prompt in plain text.
        check_json(&record).map_err(|error| (server.default_dialect(), error))?;
        let (choice, body) = receive_invocation(server, head, record)?;
        let exchange = Exchange::begin(server, caller, choice, body, false).await?;
        if exchange.streams { gathered(exchange).await } else { exchange.whole().await }
    };
    let placed = |error: Error| Error::new(error.kind(), format!("in record {number}, {error}"));
    let reply = exchange.await.map_err(|(dialect, error)| (dialect, placed(error)))?;
    let mut line = match reply.content_type == "application/json" {
        true => reply.body.trim_ascii().to_vec(),
        // Plain text may have line ends of its own.
        false => json!(String::from_utf8_lossy(&reply.body)).to_string().into_bytes(),
    };
    line.push(b'\n');
    Ok(line)
}
