//! The blocks of `system` and `messages`, which make the chat.

use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_core::Error;

use super::signature;
use crate::images;
use crate::transcript::{Content, Transcript};
use crate::typed::TextOrList;

#[derive(Deserialize)]
pub(super) struct InputMessage {
    role: Role,
    content: Option<TextOrList<Block>>,
    /// Of a system message, as is the next.
    clear_at: Option<ClearAt>,
    output_config: Option<TurnConfig>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ClearAt {
    Never,
    NextUserMessage,
}

#[derive(Deserialize)]
struct TurnConfig {
    effort: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Block {
    Text { text: String },
    Image { source: ImageSource },
    Document { source: DocumentSource, title: Option<String> },
    Thinking { thinking: String, signature: Option<String> },
    RedactedThinking,
    ToolUse { id: String, name: String, input: Map<String, Value> },
    ToolResult { tool_use_id: String, content: Option<TextOrList<Block>>, is_error: Option<bool> },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum ImageSource {
    Base64 { data: String },
    Url { url: String },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum DocumentSource {
    Text {
        data: String,
    },
    #[serde(other)]
    Other,
}

impl From<String> for Block {
    fn from(text: String) -> Self {
        Self::Text { text }
    }
}

pub(super) fn transcript(system: TextOrList<Block>, messages: Vec<InputMessage>) -> Result<Transcript, Error> {
    if messages.is_empty() {
        return Err(Error::invalid("`messages` must have at least one message"));
    }
    let (mut chat, last_turn) = (Transcript::default(), last_turn(&messages));
    system.0.into_iter().try_for_each(|block| add(&mut chat, Role::System, block))?;
    chat.end_message();
    for (index, InputMessage { role, content, clear_at, .. }) in messages.into_iter().enumerate() {
        if role == Role::System && clear_at == Some(ClearAt::NextUserMessage) && index < last_turn {
            continue;
        }
        let content = content.or((role == Role::System).then(TextOrList::default));
        for block in content.ok_or_else(|| Error::invalid(format!("`messages[{index}]` needs a `content`")))?.0 {
            add(&mut chat, role, block)?;
        }
        chat.end_message();
    }
    Ok(chat)
}

/// The index of the user's last message.
fn last_turn(messages: &[InputMessage]) -> usize {
    messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0)
}

/// A system message may set the effort for the turn that it follows.
pub(super) fn effort_of_last_turn(messages: &[InputMessage]) -> Option<String> {
    messages[last_turn(messages)..].iter().rev().find_map(|message| message.output_config.as_ref()?.effort.clone())
}

fn add(chat: &mut Transcript, role: Role, block: Block) -> Result<(), Error> {
    match (role, block) {
        (Role::Assistant, Block::Thinking { thinking, signature }) => {
            let hidden = signature.filter(|_| thinking.is_empty()).and_then(|it| signature::carried_by(&it));
            chat.add_reasoning(&hidden.unwrap_or(thinking));
        }
        // Only its maker can read it.
        (Role::Assistant, Block::RedactedThinking) => {}
        (Role::Assistant, Block::ToolUse { id, name, input }) => chat.add_call(&id, &name, input.into()),
        (Role::User, Block::ToolResult { tool_use_id, content, is_error }) => {
            let contents = content.unwrap_or_default().0.into_iter().map(plain).collect::<Result<_, _>>()?;
            chat.add_result(&tool_use_id, contents, is_error == Some(true));
        }
        // An empty system message would displace the template's own.
        (Role::System, Block::Text { text }) if text.is_empty() => {}
        (Role::System, block) => chat.add("system", plain(block)?),
        (Role::User, block) => chat.add("user", plain(block)?),
        (Role::Assistant, block) => chat.add("assistant", plain(block)?),
    }
    Ok(())
}

/// A block that any message or result may have.
fn plain(block: Block) -> Result<Content, Error> {
    let refusal = match block {
        Block::Text { text } => return Ok(Content::Text(text)),
        Block::Image { source: ImageSource::Base64 { data } } => return images::from_base64(&data).map(Content::Image),
        Block::Image { source: ImageSource::Url { url } } => return images::from_url(&url).map(Content::Image),
        Block::Document { source: DocumentSource::Text { data }, title } => {
            return Ok(Content::Text(title.map(|title| title + "\n").unwrap_or_default() + &data));
        }
        Block::Document { .. } => {
            "a `document` must have a `source` of the type text; send a PDF's text, or its pages as images"
        }
        Block::ToolResult { .. } => "a `tool_result` block belongs in a user message",
        _ => "`thinking` and `tool_use` blocks belong in an assistant message",
    };
    Err(Error::invalid(refusal))
}
