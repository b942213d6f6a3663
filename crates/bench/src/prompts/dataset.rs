use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tailrace_core::{Message, Prompt};

use super::Item;
use super::rows::{self, Row, field};
use crate::files::read_text;
use crate::{Counter, Error};

const PROMPT_KEYS: [&str; 5] = ["messages", "conversations", "prompt", "inputs", "text"];
const LIMIT_KEYS: [&str; 4] = ["max_tokens", "max_new_tokens", "output_tokens", "output_length"];

/// At least one row.
#[derive(Clone)]
pub struct Dataset(pub(super) Arc<[Arc<Item>]>);

impl Dataset {
    pub(crate) fn new(items: impl IntoIterator<Item = Arc<Item>>) -> Option<Self> {
        Some(Self(items.into_iter().collect())).filter(|dataset| !dataset.0.is_empty())
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&path.to_string_lossy(), &read_text(path)?)
    }

    fn parse(file: &str, text: &str) -> Result<Self, Error> {
        let mut items = Vec::new();
        rows::read(file, text, &PROMPT_KEYS, |row| item(&row).map(|item| items.extend(item.map(Arc::new))))?;
        Self::new(items).ok_or_else(|| Error::at(file, 1, "there are no prompts"))
    }

    /// For each range of lengths, the rows in it, if there are any.
    pub fn split(&self, buckets: &[Range<usize>], counter: &Counter) -> Vec<Option<Self>> {
        let lengths =
            Vec::from_iter(self.0.iter().map(|item| counter.count(&item.text(), true).map(|(tokens, _)| tokens)));
        let within = |bucket: &Range<usize>| {
            let fitting =
                self.0.iter().zip(&lengths).filter(|(_, length)| length.is_some_and(|it| bucket.contains(&it)));
            Self::new(fitting.map(|(item, _)| Arc::clone(item)))
        };
        buckets.iter().map(within).collect()
    }
}

/// `None` for a ShareGPT conversation in which no person speaks, of which the real file has many.
fn item(row: &Row<'_>) -> Result<Option<Item>, Error> {
    let (key, value) = row.get(&PROMPT_KEYS).ok_or_else(|| row.lacks(&PROMPT_KEYS[..4]))?;
    let is_list = PROMPT_KEYS[..2].contains(&key);
    // A table's cell has its list as text.
    let unpacked = value.as_str().filter(|_| is_list).and_then(|text| serde_json::from_str(text).ok());
    let prompt = match (key, unpacked.as_ref().unwrap_or(value)) {
        ("conversations", Value::Array(turns)) => {
            let is_person = |who: &str| ["human", "user"].iter().any(|it| it.eq_ignore_ascii_case(who));
            let asking = turns.iter().find(|turn| text_in(turn, &["from", "role"]).is_some_and(is_person));
            let said = asking.and_then(|turn| text_in(turn, &["value", "content"]));
            let Some(text) = said.filter(|text| !text.trim().is_empty()) else { return Ok(None) };
            Prompt::Text(text.to_owned())
        }
        (_, Value::Array(turns)) => {
            let problem =
                || row.error(format!("`{key}` must be a list of messages, each with a `role` and a text `content`"));
            Prompt::Chat(messages(turns).ok_or_else(problem)?)
        }
        (_, Value::String(text)) if !is_list && !text.trim().is_empty() => Prompt::Text(text.clone()),
        _ => {
            return Err(
                row.error(format!("`{key}` must be {}", if is_list { "a list" } else { "text that is not empty" }))
            );
        }
    };
    let inner =
        || LIMIT_KEYS.into_iter().find_map(|key| Some((key, field(row.get(&["parameters"])?.1.as_object()?, key)?)));
    let limit = row.get(&LIMIT_KEYS).or_else(inner).map(|(key, value)| {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        let count =
            number.filter(|number| number.fract() == 0.0 && (1.0..1e9).contains(number)).map(|number| number as usize);
        count.ok_or_else(|| row.error(format!("`{key}` must be a whole number above 0; got {value}")))
    });
    Ok(Some(Item { max_tokens: limit.transpose()?, ..Item::new(prompt) }))
}

/// Of the first of `keys` that has any.
fn text_in<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|key| field(object.as_object()?, key)?.as_str())
}

/// Without the answer that a training set ends in.
fn messages(turns: &[Value]) -> Option<Vec<Message>> {
    let message = |turn: &Value| {
        let content = match field(turn.as_object()?, "content")? {
            Value::Array(parts) => parts.iter().map(|part| text_in(part, &["text"])).collect::<Option<_>>()?,
            other => other.as_str()?.to_owned(),
        };
        Some(Message::new(text_in(turn, &["role"])?.to_lowercase(), content))
    };
    let mut messages: Vec<_> = turns.iter().map(message).collect::<Option<_>>()?;
    while messages.pop_if(|last| last.role == "assistant").is_some() {}
    Some(messages).filter(|messages| !messages.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::decode;

    fn read(bytes: impl Into<Vec<u8>>) -> Result<Vec<String>, String> {
        let dataset = decode("f", bytes.into()).and_then(|text| Dataset::parse("f", &text));
        Ok(dataset.map_err(|error| error.to_string())?.0.iter().map(|item| item.text()).collect())
    }

    #[test]
    fn a_dataset_reads_alike_however_it_was_saved() {
        for text in [
            "{\"prompt\": \"a, b\"}\n{\"inputs\": \"é\\nd\"}",
            "\n{\"Prompt\": \"a, b\", \"id\": 1}\n\n{\n \"messages\": [{\"role\": \"user\", \"content\": \"é\\nd\"}, {\"role\": \"assistant\", \"content\": \"x\"}]\n}\n",
            r#"[{"conversations": [{"from": "gpt", "value": "x"}, {"from": "human", "value": "a, b"}]}, {"conversations": []},
                {"conversations": [{"from": "human", "value": "é\nd"}, {"from": "gpt", "value": "x"}]}]"#,
            r#"{"Conversations": [{"From": "GPT", "Value": "x"}, {"From": "Human", "Value": "a, b"}]}
                {"MESSAGES": [{"Role": "User", "Content": [{"Text": "é\nd"}]}, {"Role": "Assistant", "Content": "x"}]}"#,
            "id,prompt\n1,\"a, b\"\n2,\"é\nd\"\n",
            "sep=;\nMy prompts;;\n\n Prompt ;Max Tokens;\na, b;5;\n;;\n\"é\nd\";7.0;\n",
            "```csv\nprompt,id\n\"a, b\",1\n\"é\nd\",2\n```",
            "inputs\tid\na, b\t1\n\"é\nd\"\t2",
        ] {
            let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            for saved in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), utf16] {
                assert_eq!(read(saved), Ok(vec!["a, b".to_owned(), "é\nd".to_owned()]), "{text}");
            }
        }
    }

    #[test]
    fn a_limit_is_found_beside_the_prompt_or_among_its_parameters() {
        let text = r#"{"prompt": "a", "Max Tokens": "3"} {"inputs": "b", "Parameters": {"Max_New_Tokens": 4}}
            {"inputs": "c", "parameters": {"max_new_tokens": null}}"#;
        let limits = Vec::from_iter(Dataset::parse("f", text).unwrap().0.iter().map(|item| item.max_tokens));
        assert_eq!(limits, [Some(3), Some(4), None]);
    }

    #[test]
    fn an_error_names_the_line_and_the_key() {
        for (text, expected) in [
            (
                &b"{\"prompt\": \"a\"}\n\n{\"question\": \"b\"}"[..],
                "f:3: the row has no `messages` or `conversations` or `prompt` or `inputs`; it has `question`",
            ),
            (b"{\"prompt\": \"a\"}\n{\"prompt\": 5}", "f:2: `prompt` must be text that is not empty"),
            (
                b"[{\"prompt\": \"a\"},\n {\"prompt\": \"b\", \"max_tokens\": 0}]",
                "f:2: `max_tokens` must be a whole number above 0; got 0",
            ),
            (b"{\"prompt\": \"a\"}\n{prompt}", "f:2: this is not valid JSON: key must be a string"),
            (
                b"prompt\na\nb, c",
                "f:3: the row has more cells than the header; put quotes around text that has a delimiter",
            ),
            (b"prompt\ncaf\xe9", "f:2: this is not UTF-8; save the file as UTF-8"),
            (b"id,prompt\n1,\"a\n2,b", "f:2: a quote opens here, and never closes"),
            (b"id,prompt\n1,a\n2,", "f:3: `prompt` is empty"),
            (b"prompt\n", "f:1: there are no prompts"),
        ] {
            assert_eq!(read(text), Err(expected.to_owned()));
        }
    }
}
