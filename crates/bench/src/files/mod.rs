//! The files that users write.

mod text;
mod yaml;

pub(crate) use text::{Text, TextFile};
pub(crate) use yaml::{Document, Node};

fn letters(key: &str) -> impl Iterator<Item = char> {
    key.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
}

/// A key, however it is capitalised and joined.
pub(crate) fn plain(key: &str) -> String {
    letters(key).collect()
}

pub(crate) fn is_alike(key: &str, other: &str) -> bool {
    letters(key).eq(letters(other))
}

/// Yes or no, as YAML, spreadsheets and Python write them.
pub(crate) fn parse_flag(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Whether a number is like `2.000` or `2,000`, which is two in some countries and two thousand in others.
pub(crate) fn may_be_thousands(number: &str) -> bool {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    number.len() <= "999.000".len()
        && number.split_once(['.', ',']).is_some_and(|(whole, rest)| {
            !whole.is_empty() && !whole.starts_with('0') && is_digits(whole) && rest.len() == 3 && is_digits(rest)
        })
}
