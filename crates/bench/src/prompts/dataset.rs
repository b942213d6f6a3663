//! The rows of a user's file that a run sends, in order.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::packed::{PackedRows, RowStart};
use super::row_request::{self, PROMPT_KEYS};
use super::{Item, rows};
use crate::files::TextFile;
use crate::{Counter, Error};

/// At least one row.
#[derive(Clone)]
pub struct Dataset {
    rows: Arc<PackedRows>,
    /// Those of `rows` that are in this dataset.
    starts: Arc<Vec<RowStart>>,
}

impl Dataset {
    pub(crate) fn new(rows: &Arc<PackedRows>, starts: Vec<RowStart>) -> Option<Self> {
        (!starts.is_empty()).then(|| Self { rows: Arc::clone(rows), starts: starts.into() })
    }

    /// With a sentence for each kind of thing in the file that is not sent.
    pub fn read(path: &Path) -> Result<(Self, Vec<String>), Error> {
        Self::parse(TextFile::open(path)?)
    }

    fn parse(mut file: TextFile) -> Result<(Self, Vec<String>), Error> {
        let (mut rows, mut starts) = (PackedRows::default(), Vec::new());
        let omissions = rows::read(&mut file, &PROMPT_KEYS, |row, omissions| {
            if let Some(packed) = row_request::read(row, omissions)? {
                starts.push(rows.add(&packed).map_err(|problem| row.error(problem))?);
            }
            Ok(())
        })?;
        let dataset =
            Self::new(&rows.into(), starts).ok_or_else(|| Error::at(&file.name, 1, "there are no prompts"))?;
        Ok((dataset, omissions.notes(&file.name)))
    }

    pub(super) fn num_rows(&self) -> usize {
        self.starts.len()
    }

    /// The rows go round, in both directions.
    pub(super) fn row(&self, number: i64) -> Item {
        self.rows.get(self.starts[number.rem_euclid(self.num_rows() as i64) as usize])
    }

    pub(super) fn items(&self) -> impl Iterator<Item = Item> {
        self.starts.iter().map(|&start| self.rows.get(start))
    }

    /// For each range of lengths, the rows in it, if there are any. Then the number of rows that are in none.
    pub fn split(&self, buckets: &[Range<usize>], counter: &Counter) -> (Vec<Option<Self>>, usize) {
        let mut parts = vec![Vec::new(); buckets.len()];
        let mut left_out = 0;
        for (item, &start) in self.items().zip(self.starts.iter()) {
            let length = counter.count(&item.text(), true).map(|(tokens, _)| tokens);
            let fits = |bucket: &Range<usize>| length.is_some_and(|length| bucket.contains(&length));
            for (_, part) in buckets.iter().zip(&mut parts).filter(|(bucket, _)| fits(bucket)) {
                part.push(start);
            }
            left_out += usize::from(!buckets.iter().any(fits));
        }
        (parts.into_iter().map(|starts| Self::new(&self.rows, starts)).collect(), left_out)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(bytes: impl AsRef<[u8]>) -> Result<(Dataset, Vec<String>), Error> {
        Dataset::parse(TextFile::copy_of("f", bytes.as_ref())?)
    }

    fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let (dataset, _) = parse(bytes).map_err(|error| error.to_string())?;
        Ok(dataset.items().map(|item| item.text()).collect())
    }

    #[test]
    fn rows_and_line_numbers_hold_wherever_a_piece_of_the_file_ends() {
        let formats = [
            ("", "{\"prompt\": \"é\\n\\ud83d\\ude42\", \"x\": -1.5e+3,\r\n\"y\": null}\r\n", "{}"),
            ("[", "{\"prompt\":\r\n\"é\\n🙂\"},\r\n", "{}]"),
            ("prompt,id\r\n", "\"é\r\n🙂\",1\r\n", "a,1,2"),
        ];
        for (start, row, bad_row) in formats {
            let num_rows = 30;
            for shift in 0..row.len() {
                let good = format!("{start}{}\r\n{}", " ".repeat((64 << 10) - 200 + shift), row.repeat(num_rows));
                let refusal = read(format!("{good}{bad_row}")).unwrap_err();
                let line = good.lines().count() + 1;
                assert!(refusal.starts_with(&format!("f:{line}: the row has ")), "{refusal}");
                let end = if start == "[" { "]" } else { "" };
                assert_eq!(read(good + end).unwrap(), vec!["é\n🙂"; num_rows]);
            }
        }
    }

    #[test]
    fn a_row_may_be_longer_than_many_pieces() {
        let long = "é, ".repeat(100_000);
        for text in [format!("{{\"prompt\": \"{long}\"}} {{\"prompt\": \"a\"}}"), format!("prompt\n\"{long}\"\na")] {
            assert_eq!(read(text).unwrap(), [&long, "a"]);
        }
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
            "{\"prompt\": \"a, b\"},\n\u{feff}{\"prompt\": \"é\\nd\"},\n",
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
    fn a_file_over_the_limit_is_refused_by_its_stated_size() {
        let sparse = tempfile::NamedTempFile::new().unwrap();
        sparse.as_file().set_len(5 << 30).unwrap();
        let refusal = Dataset::read(sparse.path()).map(drop).unwrap_err().to_string();
        assert!(refusal.contains("has 5.0 GiB, over the limit of 2 GiB"), "{refusal}");
    }

    #[test]
    fn a_limit_is_found_beside_the_prompt_or_among_its_parameters() {
        let text = r#"{"prompt": "a", "Max Tokens": "3"} {"inputs": "b", "Parameters": {"Max_New_Tokens": 4}}
            {"inputs": "c", "parameters": {"max_new_tokens": null}}"#;
        let limits = Vec::from_iter(parse(text).unwrap().0.items().map(|item| item.max_tokens));
        assert_eq!(limits, [Some(3), Some(4), None]);
    }

    #[test]
    fn settings_are_read_as_spreadsheets_write_them() {
        for (text, expected) in [
            (
                "prompt;temperature;top_p;stop\na;1,5;0,125;0,5",
                json!({"temperature": 1.5, "top_p": 0.125, "stop": "0,5"}),
            ),
            ("prompt,do_sample,ignore_eos\na,yes,1", json!({"ignore_eos": true, "temperature": 1})),
            ("prompt,do_sample,temperature,ignore_eos\na,0,0.7,FALSE", json!({"ignore_eos": false})),
        ] {
            let mut fields = parse(text).unwrap().0.row(0).settings.unwrap().fields;
            fields.as_object_mut().unwrap().shift_remove("messages");
            assert_eq!(fields, expected, "{text}");
        }
    }

    #[test]
    fn no_row_or_field_is_lost_in_silence() {
        let chat = || json!([[["system", "s"], ["user", "a"]], null]);
        let cases: [(&str, Value, &[&str]); 13] = [
            (r#"{"conversations": [{"from": "prompter", "value": "a"}]}"#, json!([["a", null]]), &[]),
            (r#"{"system": "s", "prompt": "a"}"#, json!([chat()]), &[]),
            ("System Prompt,prompt\ns,a\n,b", json!([chat(), ["b", null]]), &[]),
            (
                r#"{"conversations": [{"from": "system", "value": "s"}, {"from": "human", "value": "a"}]}"#,
                json!([chat()]),
                &[],
            ),
            (r#"{"prompt": "a", "max_completion_tokens": 7}"#, json!([["a", 7]]), &[]),
            (
                r#"{"custom_id": 1, "body": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 7}}"#,
                json!([[[["user", "a"]], 7]]),
                &["f: these fields are not sent: custom_id"],
            ),
            (
                r#"{"prompt": "a", "text": "b", "context": "c"}"#,
                json!([["a", null]]),
                &["f: these fields are not sent: text, context"],
            ),
            (
                r#"{"conversations": []} {"conversations": []} {"prompt": "a"}"#,
                json!([["a", null]]),
                &["f:1: left out, here and in 1 more: a conversation in which no person speaks"],
            ),
            (
                "prompt\tmax_tokens\n\"a\t1\nb\t2\nsay \"c\"\t3\n\"d\" e\t4",
                json!([["\"a", 1], ["b", 2], ["say \"c\"", 3], ["\"d\" e", 4]]),
                &[],
            ),
            ("prompt,max_tokens\na,5\nTotal,5", json!([["a", 5]]), &["f:3: left out: a row of totals"]),
            (
                "Mine\nprompt\nTotal recall",
                json!([["Total recall", null]]),
                &["f:1: left out: a line above the header"],
            ),
            ("id, system, prompt\n1, s, \"a\"", json!([chat()]), &["f: these fields are not sent: id"]),
            ("| prompt | max_tokens |\n|---|--:|\n| a | 5 |", json!([["a", 5]]), &[]),
        ];
        for (text, rows, notes) in cases {
            let (dataset, noted) = parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(Value::from_iter(dataset.items().map(|item| item.outline())), rows, "{text}");
            assert_eq!(noted, notes, "{text}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_key() {
        const UNCLOSED: &str = "f:2: a quote opens here, and does not close at the end of its cell; \
            put the whole cell in quotes, and double those in it";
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
            (b"id,prompt\n1,\"a\n2,b", UNCLOSED),
            (b"id,prompt\n1,\"a\n2,b \"c\"\n3,d", UNCLOSED),
            (b"id,prompt\n1,\"a\" b", UNCLOSED),
            (
                b"prompt\tid\n\"a\t1\nb\"\t2",
                "f:2: a quote opens here and closes in another row, so this may be one row or several; save the file as CSV or JSON lines",
            ),
            (
                b"prompt;max_tokens\n\na;2.000",
                "f:3: `max_tokens` is 2.000, which may or may not be thousands; write only its digits",
            ),
            (
                br#"{"prompt": "a", "max_tokens": 2.000}"#,
                "f:1: `max_tokens` is 2.000, which may or may not be thousands; write only its digits",
            ),
            (
                b"prompt,min_tokens\na,1.000",
                "f:2: `min_tokens` is 1.000, which may or may not be thousands; write only its digits",
            ),
            (b"prompt,do_sample\na,maybe", "f:2: `do_sample` must be true or false; got \"maybe\""),
            (b"prompt,Prompt\na,b", "f:2: `prompt` has two values; keep one"),
            (br#"{"prompt": "a", "prompt": "b"}"#, "f:1: `prompt` has two values; keep one"),
            (
                br#"{"conversations": [{"from": "asker", "value": "a"}, {"from": "human", "value": "b"}]}"#,
                "f:1: `conversations` has a turn from `asker`; say human, gpt or system",
            ),
            (b"id,prompt\n1,a\n2,", "f:3: `prompt` is empty"),
            (b"[{\"prompt\": \"a\"},\n", "f:2: this is not valid JSON: the list has no closing `]`"),
            (b"[{\"prompt\": \"a\"},\n5]", "f:2: a row must be an object, such as {\"prompt\": \"Hello\"}"),
            (b"prompt\n", "f:1: there are no prompts"),
        ] {
            assert_eq!(read(text), Err(expected.to_owned()));
        }
    }
}
