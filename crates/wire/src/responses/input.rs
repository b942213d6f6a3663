//! The items of `input`, which make the chat.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use tailrace_core::{Error, Message};

use super::tools::{Tool, Toolbox};
use crate::images;
use crate::tools::{CUSTOM_INPUT, arguments_for_template};
use crate::transcript::{Content, Transcript};
use crate::typed::TextOrList;

/// An item, whose `type` may be left out.
pub(super) struct InputItem(Item);

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: String,
        content: TextOrList<Part>,
    },
    Reasoning {
        summary: Option<Vec<ReasoningPart>>,
        content: Option<Vec<ReasoningPart>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: TextOrList<Part>,
    },
    AdditionalTools {
        tools: Vec<Tool>,
    },
    #[serde(rename = "item_reference")]
    Reference,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part {
    #[serde(alias = "output_text", alias = "text")]
    InputText {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    InputImage {
        image_url: Option<String>,
    },
    InputFile,
}

#[derive(Deserialize)]
struct ReasoningPart {
    text: String,
}

impl<'de> Deserialize<'de> for InputItem {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Map::deserialize(deserializer)?;
        fields.retain(|_, value| !value.is_null());
        let is_reference = fields.len() == 1 && fields.contains_key("id");
        fields.entry("type").or_insert(if is_reference { "item_reference" } else { "message" }.into());
        Item::deserialize(Value::Object(fields)).map(Self).map_err(D::Error::custom)
    }
}

impl From<String> for InputItem {
    fn from(text: String) -> Self {
        Self(Item::Message { role: "user".to_owned(), content: TextOrList(vec![text.into()]) })
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::InputText { text }
    }
}

impl InputItem {
    pub fn take_tools(&mut self) -> Vec<Tool> {
        if let Item::AdditionalTools { tools } = &mut self.0 { std::mem::take(tools) } else { Vec::new() }
    }
}

pub(super) fn messages(
    instructions: Option<String>,
    items: Vec<InputItem>,
    toolbox: &Toolbox,
) -> Result<Vec<Message>, Error> {
    let mut chat = Transcript::default();
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        chat.add("system", Content::Text(text));
    }
    for InputItem(item) in items {
        chat.end_message();
        match item {
            Item::Message { role, content } => contents(content)?.into_iter().for_each(|it| chat.add(&role, it)),
            // Another provider's item has at best a summary.
            Item::Reasoning { summary, content } => {
                let parts = content.filter(|parts| !parts.is_empty()).or(summary).unwrap_or_default();
                parts.iter().for_each(|part| chat.add_reasoning(&part.text));
            }
            Item::FunctionCall { call_id, name, namespace, arguments } => {
                let name = toolbox.name_for_model(namespace.as_deref(), &name);
                chat.add_call(&call_id, &name, arguments_for_template(&arguments));
            }
            Item::CustomToolCall { call_id, name, namespace, input } => {
                let name = toolbox.name_for_model(namespace.as_deref(), &name);
                chat.add_call(&call_id, &name, json!({CUSTOM_INPUT: input}));
            }
            Item::FunctionCallOutput { call_id, output } => chat.add_result(&call_id, contents(output)?, false),
            Item::AdditionalTools { .. } => {}
            Item::Reference => {
                return Err(Error::invalid(
                    "`item_reference` is not supported, since this server stores no responses; send the item itself",
                ));
            }
        }
    }
    Ok(chat.into_messages())
}

fn contents(TextOrList(parts): TextOrList<Part>) -> Result<Vec<Content>, Error> {
    let content = |part| match part {
        Part::InputText { text } | Part::Refusal { refusal: text } => Ok(Content::Text(text)),
        Part::InputImage { image_url: Some(url) } => images::from_url(&url).map(Content::Image),
        Part::InputImage { .. } => {
            Err(Error::invalid("an `input_image` needs an `image_url`; `file_id` is not supported"))
        }
        Part::InputFile => Err(Error::invalid("`input_file` is not supported; send the file's text as `input_text`")),
    };
    parts.into_iter().map(content).collect()
}
