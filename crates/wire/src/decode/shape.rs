//! What a record means. Each shape occurs in more than one framing.

use tailrace_core::{ErrorKind, Piece, filled};

use super::json::{Json, Kind};
use super::{DecodeError, Outcome};
use crate::{Dialect, jumpstart, kind_of_status, labels, openai, tokens};

pub(super) const DOCUMENT_KEYS: [&str; 5] =
    ["generated_text", "generation", "generated_texts", "predicted_label", "responses"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    Choices,
    Token,
    Outputs,
    /// Bedrock's Llama sends a `generation` for each token.
    Generations,
    Document,
    TextObject,
}

/// How far a record takes its answer.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Progress {
    Open,
    /// The input may end here, or bring more.
    MayEnd,
    Ended,
}

fn document(record: Json<'_>) -> Option<(Json<'_>, Json<'_>)> {
    let object = record.unwrapped()?;
    Some((object, object.pick(DOCUMENT_KEYS).into_iter().flatten().next()?))
}

impl Shape {
    pub fn of(record: Json<'_>) -> Option<(Self, Dialect)> {
        let has = |key, kind| record.get(key).filter(|value| value.kind() == kind);
        Some(if has("choices", Kind::Array).is_some() {
            (Self::Choices, Dialect::OpenAi)
        } else if let Some(token) = has("token", Kind::Object) {
            (Self::Token, if token.get("special").is_some() { Dialect::Tgi } else { Dialect::Lmi })
        } else if has("outputs", Kind::Array).is_some_and(|outputs| outputs.items().all(|it| it.kind() == Kind::Text)) {
            (Self::Outputs, Dialect::LmiOutputs)
        } else if has("generation", Kind::Text).and(record.get("generation_token_count")).is_some() {
            (Self::Generations, Dialect::JumpStart)
        } else if let Some((object, _)) = document(record) {
            (Self::Document, if object.get("generated_text").is_some() { Dialect::Tgi } else { Dialect::JumpStart })
        } else if has("text", Kind::Text).is_some() && record.entries().count() == 1 {
            (Self::TextObject, Dialect::TorchServe)
        } else {
            return None;
        })
    }

    pub fn read(
        self,
        record: Json<'_>,
        outcome: &mut Outcome,
        pieces: &mut Vec<Piece>,
    ) -> Result<Progress, DecodeError> {
        let mut say = |text: Option<Json<'_>>, is_last| {
            let text = text.and_then(Json::word).filter(|text| !text.is_empty());
            pieces.extend(text.map(|text| filled!(Piece { text: text.into_owned(), is_last })));
        };
        let progress = match self {
            Self::Choices => openai::read_record(record, outcome, pieces),
            Self::Token => tokens::read_record(record, outcome, pieces),
            Self::Outputs => {
                say(record.get("outputs").and_then(|outputs| outputs.items().next()), false);
                Progress::MayEnd
            }
            Self::TextObject => {
                say(record.get("text"), false);
                Progress::MayEnd
            }
            Self::Generations => {
                say(record.get("generation"), false);
                jumpstart::read_counts(record, outcome)
            }
            Self::Document => {
                let Some((object, value)) = document(record) else { return Ok(Progress::Open) };
                say(value.unwrapped().map(|value| value.get("content").unwrap_or(value)), true);
                object.get("details").into_iter().for_each(|details| tokens::read_details(details, outcome));
                outcome.labels = labels::read_result(object);
                Progress::Ended
            }
        };
        if outcome.finish_reason.as_deref() != Some("error") {
            return Ok(progress);
        }
        let said = record.get("token").and_then(|token| token.get("error_msg")?.string());
        Err(DecodeError::Container { message: said.as_deref().unwrap_or("error").to_owned(), kind: ErrorKind::Failed })
    }
}

/// The error that a record is, in any dialect.
pub(super) fn error_in(record: Json<'_>) -> Option<DecodeError> {
    let [error, message, of_sagemaker] = record.pick(["error", "message", "ErrorCode"]);
    error.or(message).or(of_sagemaker)?;
    let string = |object: Json<'_>, key| Some(object.get(key)?.string()?.into_owned());
    let status =
        |object: Json<'_>| object.pick(["code", "http_status_code"]).into_iter().flatten().find_map(Json::number);
    let is_flat = string(record, "object").is_some_and(|object| object == "error")
        || record.get("code").is_some_and(|code| code.kind() == Kind::Number) && string(record, "type").is_some();
    let message = string(record, "error")
        .or_else(|| string(error?, "message"))
        .or_else(|| string(record, "message").filter(|_| is_flat))
        .or_else(|| of_sagemaker.and(string(record, "Message")))?;
    let kind = match string(record, "error_type").as_deref() {
        Some("validation" | "template_error" | "tool_error") => ErrorKind::Invalid,
        Some("overloaded") => ErrorKind::Overloaded,
        _ => status(record).or_else(|| status(error?)).map_or(ErrorKind::Failed, kind_of_status),
    };
    Some(DecodeError::Container { message, kind })
}
