//! An event as a line of the log.

use std::fmt::Debug;

use chrono::{SecondsFormat, Utc};
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

struct Fields(Map<String, Value>);

impl Format {
    pub(super) fn event(self, event: &Event<'_>) -> String {
        // A field that is `None` is not visited, and stays null.
        let mut fields = Fields(event.fields().map(|field| (field.name().to_owned(), Value::Null)).collect());
        event.record(&mut fields);
        let level = *event.metadata().level();
        match fields.0.get("message").and_then(Value::as_str).filter(|_| fields.0.len() == 1) {
            Some(message) => self.message(level, message),
            None => self.record(level, fields.0),
        }
    }

    /// As text, it is for people, and has no time.
    pub(super) fn message(self, level: Level, message: &str) -> String {
        let message = match level {
            Level::ERROR => format!("error: {message}"),
            Level::WARN => format!("warning: {message}"),
            _ => message.to_owned(),
        };
        let as_record = |line: &str| self.record(level, Map::from_iter([("message".to_owned(), line.into())]));
        if self == Self::Json { Vec::from_iter(message.lines().map(as_record)).join("\n") } else { message }
    }

    /// As text, each value is still written as JSON, so that none can forge a line or command a terminal.
    fn record(self, level: Level, fields: Map<String, Value>) -> String {
        let time = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true);
        let stamp = [("time", time), ("level", level.as_str().to_lowercase())];
        let all = stamp.into_iter().map(|(name, value)| (name.to_owned(), value.into())).chain(fields);
        match self {
            Self::Json => Value::Object(all.collect()).to_string(),
            Self::Text => Vec::from_iter(all.map(|(name, value)| format!("{name}={value}"))).join(" "),
        }
    }
}

impl Fields {
    fn set(&mut self, field: &Field, value: Value) {
        self.0.insert(field.name().to_owned(), value);
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set(field, json!(format!("{value:?}")));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, json!(value));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, json!(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, json!(value));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, json!(value));
    }
}
