//! The fields of a message or a tool call that no dialect defines.

use serde_json::{Map, Value};

use super::DecodeError;
use super::json::{Json, unescape};

/// Keeps a field that means nothing here, for a gateway's caller.
pub(super) fn keep(extra: &mut Map<String, Value>, key: &str, value: Json<'_>) -> Result<(), DecodeError> {
    let value = serde_json::from_str(value.source()).map_err(|_| DecodeError::Malformed)?;
    extra.insert(unescape(key).into_owned(), value);
    Ok(())
}
