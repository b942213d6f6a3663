//! OpenAI's `logprobs`, of a chat or of a completion.

use tailrace_core::{Candidate, Token};

use super::json::{Json, unescape};

/// Reads either shape. Neither names the ids of its tokens.
pub(super) fn read(logprobs: Json<'_>) -> Vec<Token> {
    let list = |key| logprobs.unwrapped().and_then(|logprobs| logprobs.get(key)).into_iter().flat_map(Json::items);
    let text = |token: Option<Json<'_>>| Vec::from(token.and_then(Json::string).unwrap_or_default().into_owned());
    let candidate = |bytes, logprob: Option<f32>| Some(Candidate { id: 0, bytes, special: false, logprob: logprob? });
    let entry = |entry: Json<'_>| {
        let [token, bytes, logprob] = entry.pick(["token", "bytes", "logprob"]);
        (
            bytes.map_or_else(|| text(token), |bytes| bytes.items().filter_map(Json::number).collect()),
            logprob.and_then(Json::number),
        )
    };
    let of_chat = list("content").chain(list("refusal")).map(|chosen| {
        let top = chosen.get("top_logprobs").into_iter().flat_map(Json::items).map(entry);
        let (bytes, logprob) = entry(chosen);
        Token {
            bytes,
            logprob,
            top: top.filter_map(|(bytes, logprob)| candidate(bytes, logprob)).collect(),
            ..Token::default()
        }
    });
    let mut tops = list("top_logprobs");
    let of_completion = list("tokens").zip(list("token_logprobs")).map(|(token, logprob)| {
        let top = tops.next().into_iter().flat_map(Json::entries);
        let top = top
            .filter_map(|(token, logprob)| candidate(unescape(token).into_owned().into(), logprob.number()))
            .collect();
        Token { bytes: text(Some(token)), logprob: logprob.number(), top, ..Token::default() }
    });
    of_chat.chain(of_completion).collect()
}
