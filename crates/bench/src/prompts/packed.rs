//! A dataset's rows as they wait to be sent. They are kept as JSON, since a parsed request takes several times the room.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tailrace_core::{Error, Message, Prompt};
use tailrace_wire::{Body, Context, Route};

use super::{Item, RowSettings};

/// All that is kept of one row.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Packed {
    /// The prompt, unless it is a chat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// A chat's messages: the role, the content and any other keys of each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chat: Vec<(String, String, Map<String, Value>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<usize>,
    /// Fields of a request to the chat route.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub settings: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ground_truth: Option<String>,
}

impl Packed {
    /// Whether the row has nothing for the server's reader to check.
    fn is_plain(&self) -> bool {
        self.settings.is_empty() && self.chat.iter().all(|(_, _, extra)| extra.is_empty())
    }

    fn unpack(self) -> Result<Item, Error> {
        let is_plain = self.is_plain();
        let Self { text, mut chat, max_tokens, mut settings, question, ground_truth } = self;
        let (chat_prompt, settings) = if is_plain {
            let messages = chat.into_iter().map(|(role, content, _)| Message::new(role, content));
            (Prompt::Chat(messages.collect()), None)
        } else {
            chat.extend(text.clone().map(|text| ("user".to_owned(), text, Map::new())));
            settings.insert("messages".to_owned(), chat.into_iter().map(message_json).collect());
            let (prompt, settings) = as_request(settings.into())?;
            (prompt, Some(settings.into()))
        };
        Ok(Item { prompt: text.map_or(chat_prompt, Prompt::Text), max_tokens, settings, question, ground_truth })
    }
}

fn message_json((role, content, mut extra): (String, String, Map<String, Value>)) -> Value {
    extra.insert("role".to_owned(), role.into());
    extra.insert("content".to_owned(), content.into());
    extra.into()
}

/// The server's own reader checks the settings, so a row means what a request does.
fn as_request(fields: Value) -> Result<(Prompt, RowSettings), Error> {
    let body = Body::parse(Route::Chat, None, fields.to_string().as_bytes())?;
    let mut call = body.read(Context::default()).map_err(|(_, error)| error)?;
    let mut request = call.requests.pop().ok_or_else(Error::bug)?;
    request.validate()?;
    let prompt = std::mem::replace(&mut request.prompt, Prompt::Text(String::new()));
    Ok((prompt, RowSettings { request, fields }))
}

/// Rows end to end in one buffer, which several datasets may share.
#[derive(Default)]
pub(crate) struct PackedRows(Vec<u8>);

/// Where a row starts in its `PackedRows`.
#[derive(Clone, Copy)]
pub(crate) struct RowStart(usize);

impl PackedRows {
    /// Fails if the row is no valid request.
    pub fn add(&mut self, row: &Packed) -> Result<RowStart, String> {
        let start = RowStart(self.0.len());
        serde_json::to_writer(&mut self.0, row).map_err(|error| error.to_string())?;
        if !row.is_plain() {
            self.unpack(start)?;
        }
        Ok(start)
    }

    pub fn get(&self, start: RowStart) -> Item {
        self.unpack(start).expect("`add` refuses a row that cannot be unpacked")
    }

    fn unpack(&self, start: RowStart) -> Result<Item, String> {
        let mut json = serde_json::Deserializer::from_slice(&self.0[start.0..]);
        let row = Packed::deserialize(&mut json).map_err(|error| error.to_string())?;
        row.unpack().map_err(|error| error.to_string())
    }
}
