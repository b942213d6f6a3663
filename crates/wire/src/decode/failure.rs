//! Records that are errors, in any dialect.

use tailrace_core::ErrorKind;

use super::DecodeError;
use super::json::{Json, Kind};
use crate::kind_of_status;

fn string(object: Json<'_>, key: &str) -> Option<String> {
    Some(object.get(key)?.string()?.into_owned())
}

fn kind_of(record: Json<'_>) -> ErrorKind {
    let status =
        |object: Json<'_>| object.pick(["code", "http_status_code"]).into_iter().flatten().find_map(Json::number);
    match string(record, "error_type").as_deref() {
        Some("validation" | "template_error" | "tool_error") => ErrorKind::Invalid,
        Some("overloaded") => ErrorKind::Overloaded,
        _ => status(record).or_else(|| status(record.get("error")?)).map_or(ErrorKind::Failed, kind_of_status),
    }
}

/// Whether a record has any key of an error. Few do, and one pass over its keys clears the rest.
pub(super) fn may_be_error(record: Json<'_>) -> bool {
    record.entries().any(|(key, _)| matches!(key, "error" | "message" | "ErrorCode" | "detail" | "type"))
}

/// The error that a record is, as one of the dialects writes it.
pub(super) fn error_in(record: Json<'_>) -> Option<DecodeError> {
    let [error, message, of_sagemaker] = record.pick(["error", "message", "ErrorCode"]);
    error.or(message).or(of_sagemaker)?;
    let is_flat = string(record, "object").is_some_and(|object| object == "error")
        || record.get("code").is_some_and(|code| code.kind() == Kind::Number) && string(record, "type").is_some();
    let message = string(record, "error")
        .or_else(|| string(error?, "message"))
        .or_else(|| string(record, "message").filter(|_| is_flat))
        .or_else(|| of_sagemaker.and(string(record, "Message")))?;
    Some(DecodeError::Container { message, kind: kind_of(record) })
}

/// An error in some server's own form. A model could write the same, so raw text is not searched for these.
pub(super) fn vague_error_in(record: Json<'_>) -> Option<DecodeError> {
    let [error, detail, message, code, kind] = record.pick(["error", "detail", "message", "code", "type"]);
    let error = error.filter(|error| matches!(error.kind(), Kind::Object | Kind::Array | Kind::True));
    let is_alone = || record.entries().count() == 1;
    let is_error = error.is_some_and(|error| !error.is_empty())
        || kind.and_then(Json::string).is_some_and(|kind| kind == "error")
        || message.and(code).and_then(Json::number::<u16>).is_some_and(|status| (400..600).contains(&status))
        || detail.or(message).is_some() && is_alone();
    if !is_error {
        return None;
    }
    let said = message.or(detail).or(error).unwrap_or(record);
    let message = said.string().unwrap_or(said.source().into()).into_owned();
    Some(DecodeError::Container { message, kind: kind_of(record) })
}
