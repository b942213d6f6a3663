//! OpenAI's records: the first choice's deltas or message, and the usage.

use std::borrow::Cow;

use tailrace_core::Piece;

use super::calls::Calls;
use super::extra::keep;
use super::failure::error_in;
use super::json::{Json, Kind};
use super::progress::Progress;
use super::{DecodeError, Outcome, logprobs};

#[derive(Default)]
pub(super) struct ChoiceReader {
    calls: Calls,
    /// The answer comes in deltas, so a `message` can only repeat it.
    has_deltas: bool,
}

impl ChoiceReader {
    pub fn read(
        &mut self,
        record: Json<'_>,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<Progress, DecodeError> {
        let [choices, mut usage] = record.pick(["choices", "usage"]);
        let mut progress = Progress::Open;
        for (position, choice) in choices.into_iter().flat_map(Json::items).enumerate() {
            if choice.get("index").and_then(Json::number).unwrap_or(position) != 0 {
                outcome.has_other_answers = true;
            } else if self.read_choice(choice, usage.take(), outcome, pieces)? {
                progress = Progress::MayEnd;
            }
        }
        if let Some(usage) = usage {
            read_usage(usage, outcome);
        }
        Ok(progress)
    }

    /// Says whether the choice is whole.
    fn read_choice(
        &mut self,
        choice: Json<'_>,
        usage: Option<Json<'_>>,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<bool, DecodeError> {
        let keys = ["delta", "message", "text", "finish_reason", "stop_reason", "logprobs", "usage", "error"];
        let [delta, message, text, reason, stop, logprobs, own_usage, error] = choice.pick(keys);
        let has_reason = outcome.note_reason(reason);
        if let Some(stop) = stop.and_then(Json::string) {
            outcome.stop = Some(stop.into());
        }
        let is_whole = has_reason || message.is_some() && delta.is_none_or(Json::is_empty);
        let num_tokens = usage.or(own_usage).and_then(|usage| count_new_tokens(usage, is_whole, outcome));

        let mut said = Said::default();
        if let Some(delta) = delta {
            self.read_message(delta, false, &mut said)?;
            self.has_deltas |= !said.is_blank();
        }
        if let Some(message) = message.filter(|_| !self.has_deltas) {
            self.read_message(message, true, &mut said)?;
        }
        if let Some(text) = text.filter(|_| said.piece.text.is_empty()) {
            said.read_content(text)?;
        }
        let mut tokens = logprobs.map(logprobs::read).unwrap_or_default().into_iter();
        said.piece.token = tokens.next().unwrap_or_default();

        // An empty delta may be a token that has no text yet. A running count settles whether it is.
        let may_be_a_token = !is_whole && said.has_content && !said.has_role;
        if !said.is_blank() || num_tokens.map_or(may_be_a_token, |count| count > 0) {
            said.piece.num_tokens = num_tokens;
            said.add_to(pieces);
        }
        pieces.extend(tokens.map(|token| Piece { token, ..Piece::default() }));
        match error.and_then(|_| error_in(choice)) {
            Some(error) => Err(error),
            None => Ok(is_whole),
        }
    }

    /// In a message that `is_whole`, as opposed to a delta, each call is whole too.
    fn read_message(&mut self, message: Json<'_>, is_whole: bool, said: &mut Said) -> Result<(), DecodeError> {
        if message.kind() != Kind::Object {
            return said.read_content(message);
        }
        let mut function_call = None;
        for (key, value) in message.entries() {
            match key {
                "role" => said.has_role = true,
                "content" => said.read_content(value)?,
                _ if value.is_empty() => {}
                "refusal" => said.refusal += &text_of(value)?,
                "reasoning" | "reasoning_content" if value.kind() == Kind::Text => {
                    // vLLM has sent the same text under both names.
                    let reasoning = text_of(value)?;
                    if said.piece.reasoning != reasoning {
                        said.piece.reasoning += &reasoning;
                    }
                }
                "tool_calls" => {
                    for call in value.one_or_more() {
                        said.piece.tool_calls.push(self.calls.read(call, is_whole)?);
                    }
                }
                "function_call" => function_call = Some(value),
                _ => keep(&mut said.piece.extra, key, value)?,
            }
        }
        // Beside `tool_calls`, the older field repeats the first of them.
        if let Some(function) = function_call.filter(|_| said.piece.tool_calls.is_empty()) {
            said.piece.tool_calls.push(self.calls.read_function_call(function, is_whole)?);
        }
        Ok(())
    }
}

/// What one record adds to the answer.
#[derive(Default)]
struct Said {
    piece: Piece,
    refusal: String,
    has_role: bool,
    /// There is a field for text, though it may be empty.
    has_content: bool,
}

impl Said {
    fn is_blank(&self) -> bool {
        self.piece.text.is_empty() && self.refusal.is_empty() && self.piece == Piece::default()
    }

    /// A string, or a list of typed parts.
    fn read_content(&mut self, content: Json<'_>) -> Result<(), DecodeError> {
        self.has_content = true;
        for part in content.one_or_more() {
            let kind = part.get("type").and_then(Json::string);
            match kind.as_deref() {
                None | Some("text" | "output_text") => self.piece.text += &text_of(part)?,
                Some("refusal") => self.refusal += &text_of(part)?,
                Some("thinking" | "reasoning" | "reasoning_text") => self.piece.reasoning += &text_of(part)?,
                Some(other) => return Err(DecodeError::Unsupported(format!("content of the type `{other:.40}`"))),
            }
        }
        Ok(())
    }

    fn add_to(mut self, pieces: &mut Vec<Piece>) {
        if self.refusal.is_empty() {
            pieces.push(self.piece);
        } else if self.piece.text.is_empty() {
            self.piece.text = self.refusal;
            self.piece.is_refusal = true;
            pieces.push(self.piece);
        } else {
            pieces.extend([self.piece, Piece { text: self.refusal, is_refusal: true, ..Piece::default() }]);
        }
    }
}

/// The text of a string, of a part, or of a list of them.
fn text_of(value: Json<'_>) -> Result<Cow<'_, str>, DecodeError> {
    let text = match value.kind() {
        Kind::Array => Some(value.items().map(text_of).collect::<Result<String, _>>()?.into()),
        Kind::Object => {
            let inner = value.pick(["text", "refusal", "thinking", "reasoning"]).into_iter().flatten().next();
            inner.map(text_of).transpose()?
        }
        _ => value.word(),
    };
    text.ok_or_else(|| DecodeError::Unsupported("content that is not text".into()))
}

/// Notes the usage, and returns how many tokens it adds if it is a running count.
fn count_new_tokens(usage: Json<'_>, is_last: bool, outcome: &mut Outcome) -> Option<usize> {
    let before = outcome.usage.completion_tokens.unwrap_or(0);
    read_usage(usage, outcome);
    // A count that first comes with the end is the whole answer's, and says nothing of this record.
    let now = outcome.usage.completion_tokens.filter(|_| before > 0 || !is_last)?;
    Some(now.saturating_sub(before))
}

fn read_usage(usage: Json<'_>, outcome: &mut Outcome) {
    outcome.note_counts(usage.get("prompt_tokens"), usage.get("completion_tokens"));
    let detail = |group, key| usage.get(group)?.get(key)?.number();
    let cached =
        detail("prompt_tokens_details", "cached_tokens").or_else(|| usage.get("prompt_cache_hit_tokens")?.number());
    let accepted = detail("completion_tokens_details", "accepted_prediction_tokens");
    let known = &mut outcome.usage;
    known.cached_tokens = cached.unwrap_or(known.cached_tokens);
    known.guessed_tokens = accepted.unwrap_or(known.guessed_tokens);
    known.reasoning_tokens = detail("completion_tokens_details", "reasoning_tokens").or(known.reasoning_tokens);
}
