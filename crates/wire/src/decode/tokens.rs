//! TGI's and LMI's token records, and their details.

use tailrace_core::{Candidate, Piece, Token};

use super::Outcome;
use super::json::Json;
use super::progress::Progress;

fn read_token(token: Json<'_>) -> Token {
    let [id, text, logprob, log_prob, special, special_token] =
        token.pick(["id", "text", "logprob", "log_prob", "special", "special_token"]);
    Token {
        id: id.and_then(|id| id.unwrapped()?.number()).unwrap_or(0),
        bytes: text.and_then(Json::string).unwrap_or_default().into_owned().into(),
        special: special.is_some_and(Json::is_true) || special_token.is_some_and(Json::is_true),
        logprob: logprob.or(log_prob).and_then(Json::number),
        ..Token::default()
    }
}

/// `top` lists the likeliest tokens at its position.
fn read_piece(token: Json<'_>, top: Option<Json<'_>>) -> Piece {
    let candidate =
        |Token { id, bytes, special, logprob, .. }| Some(Candidate { id, bytes, special, logprob: logprob? });
    let mut token = read_token(token);
    token.top = top.into_iter().flat_map(Json::items).map(read_token).filter_map(candidate).collect();
    let text = if token.special { String::new() } else { String::from_utf8_lossy(&token.bytes).into_owned() };
    Piece { text, token, ..Piece::default() }
}

/// A piece for each token that a whole reply's `details` list. Their texts add up to `text`.
pub(super) fn read_listed_tokens(details: Json<'_>, text: &str) -> Vec<Piece> {
    let [tokens, mut tops] = details.pick(["tokens", "top_tokens"]).map(|list| list.into_iter().flat_map(Json::items));
    let mut pieces = Vec::from_iter(tokens.map(|token| read_piece(token, tops.next())));
    // The reply's own text has the last word: it may repeat the prompt, or lack a stop string.
    if String::from_iter(pieces.iter().map(|piece| piece.text.as_str())) != text {
        for (position, piece) in pieces.iter_mut().enumerate() {
            piece.text = if position == 0 { text.to_owned() } else { String::new() };
        }
    }
    pieces
}

pub(super) fn read_record(record: Json<'_>, outcome: &mut Outcome, pieces: &mut Vec<Piece>) -> Progress {
    let [token, top, whole_text, details] = record.pick(["token", "top_tokens", "generated_text", "details"]);
    if let Some(token) = token {
        let mut piece = read_piece(token, top);
        piece.is_last = whole_text.is_some();
        pieces.push(piece);
    }
    details.into_iter().for_each(|details| read_details(details, outcome));
    if whole_text.is_some() { Progress::Ended } else { Progress::Open }
}

pub(super) fn read_details(details: Json<'_>, outcome: &mut Outcome) {
    let [reason, prompt, generated] = details.pick(["finish_reason", "input_length", "generated_tokens"]);
    outcome.note_reason(reason);
    outcome.note_counts(prompt, generated);
}
