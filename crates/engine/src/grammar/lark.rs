//! Pieces of llguidance's Lark syntax.

use llguidance::regex_to_lark;
use serde_json::Value;

use crate::text::Text;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// `ascii_classes` lists those of `\d`, `\w` and `\s` that mean ASCII alone, by their letters.
pub(super) fn regex(pattern: &str, ascii_classes: &str) -> String {
    if pattern.is_empty() { literal("") } else { format!("/{}/", regex_to_lark(pattern, ascii_classes)) }
}

/// A special token has no spelling in a grammar, and goes by its id.
fn special_token(text: &Text, marker: &str) -> Option<String> {
    text.id_of(marker).filter(|&id| text.is_special(id)).map(|id| format!("<[{id}]>"))
}

pub(super) fn marker(text: &Text, marker: &str) -> String {
    special_token(text, marker).unwrap_or_else(|| literal(marker))
}

/// A terminal's body, for any text that does not spell out `marker`.
pub(super) fn text_without(marker: &str) -> String {
    format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", literal(marker))
}

/// Defines `rule` as free text up to the first `marker`, and that marker.
pub(super) fn text_through(rule: &str, text: &Text, marker: &str) -> String {
    match special_token(text, marker) {
        Some(token) => {
            let terminal = rule.to_uppercase();
            format!("{rule}: {terminal} {token}\n{terminal}: {}\n", text_without(marker))
        }
        None => format!("{rule}[lazy]: {ANY_TEXT} {}\n", literal(marker)),
    }
}
