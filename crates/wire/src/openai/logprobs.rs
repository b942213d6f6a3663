//! The two shapes of `logprobs`.

use serde_json::{Map, Value, json};
use tailrace_core::Piece;

/// A token that is only part of a character is written as OpenAI writes it, so that no two look alike.
fn spelled(bytes: &[u8]) -> String {
    let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escaped, str::to_owned)
}

pub(super) fn chat(pieces: &[Piece]) -> Value {
    let entry =
        |bytes: &[u8], logprob: Option<f32>| json!({"token": spelled(bytes), "logprob": logprob, "bytes": bytes});
    let with_top = |Piece { token, .. }: &Piece| {
        let mut chosen = entry(&token.bytes, token.logprob);
        chosen["top_logprobs"] = token.top.iter().map(|top| entry(&top.bytes, Some(top.logprob))).collect();
        chosen
    };
    json!({"content": pieces.iter().map(with_top).collect::<Value>()})
}

/// `offset` is where the first piece starts in the choice's text, in characters, and moves past the last.
pub(super) fn completion(echoed: &[Piece], generated: &[Piece], offset: &mut usize) -> Value {
    let pieces = || echoed.iter().chain(generated);
    let top = |Piece { token, .. }: &Piece| {
        let candidates = token.top.iter().map(|top| (&top.bytes, top.logprob)).chain([(&token.bytes, token.logprob?)]);
        Some(candidates.map(|(bytes, logprob)| (spelled(bytes), logprob.into())).collect::<Map<_, _>>())
    };
    let advance = |(index, piece): (usize, &Piece)| {
        // A new token goes by its own bytes, since its text may be held back for a stop string.
        let starts = piece.token.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        let len = if piece.token.special || index < echoed.len() { piece.text.chars().count() } else { starts };
        std::mem::replace(offset, *offset + len)
    };
    json!({
        "tokens": pieces().map(|piece| spelled(&piece.token.bytes)).collect::<Value>(),
        "token_logprobs": pieces().map(|piece| piece.token.logprob).collect::<Value>(),
        "top_logprobs": pieces().map(top).collect::<Value>(),
        "text_offset": pieces().enumerate().map(advance).collect::<Value>(),
    })
}

/// vLLM's `prompt_logprobs`: for each token but the first, itself and the `count` likeliest, by their ids.
pub(super) fn prompt(pieces: &[Piece], count: usize) -> Value {
    let entry = |id: u32, bytes: &[u8], logprob: f32, rank: Option<usize>| {
        (id.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": String::from_utf8_lossy(bytes)}))
    };
    let position = |Piece { token, .. }: &Piece| {
        let own = entry(token.id, &token.bytes, token.logprob?, token.rank);
        let likeliest = token.top.iter().take(count).zip(1..);
        let others = likeliest.map(|(top, rank)| entry(top.id, &top.bytes, top.logprob, Some(rank)));
        Some(Value::Object([own].into_iter().chain(others).collect()))
    };
    pieces.iter().map(position).collect()
}
