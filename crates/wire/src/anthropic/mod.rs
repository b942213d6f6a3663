//! Anthropic's Messages API.

mod content;
mod signature;
mod write;

use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_core::{ChatOptions, Constraint, Error, Request, ToolChoice as Choice};

use self::content::{Block, InputMessage};
use self::write::MessagesWriter;
use crate::errors::no_threads;
use crate::fields::{Fields, Neutral, shortened};
use crate::stop_reason::Stops;
use crate::typed::{self, TextOrList};
use crate::{Call, Context, controls, tools};

/// Those that it reads or that change no answer, beside what every dialect knows. `context_management` lets a server
/// drop old blocks, and Claude Code always sends it.
#[rustfmt::skip]
pub(crate) const FIELDS: &[&str] = &[
    "messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format", "cache_control", "speed",
    "inference_geo", "diagnostics", "user_profile_id", "workspace_id", "context_management", "anthropic_version",
    "billing_policy", "fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes", "thread", "compaction",
];
const STATEFUL: [(&str, Neutral); 3] =
    [("container", Neutral::Never), ("mcp_servers", Neutral::Empty), ("compaction", Neutral::Never)];

/// Its limit, its stop strings and its sampling controls are read as in every dialect.
#[derive(Deserialize)]
struct Body {
    messages: Vec<InputMessage>,
    system: Option<TextOrList<Block>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<Format>,
    stream: Option<bool>,
}

#[derive(Deserialize)]
struct Tool {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
struct ToolChoice {
    #[serde(flatten)]
    mode: Mode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Mode {
    Auto,
    Any,
    None,
    Tool { name: String },
}

#[derive(Deserialize)]
struct Thinking {
    #[serde(rename = "type")]
    mode: ThinkingMode,
    display: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Disabled,
    Adaptive,
    BetweenTools,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    JsonSchema { schema: Map<String, Value> },
}

pub(crate) fn read(value: &Value, context: Context<'_>) -> Result<Call, Error> {
    let body: Body = typed::parse(value)?;
    let stream = body.stream == Some(true);
    let hides_thinking = body.thinking.as_ref().is_some_and(|it| it.display.as_deref() == Some("omitted"));
    let request = body.into_request(Fields::of("body", value)?)?;
    if request.max_tokens.is_none() {
        return Err(Error::invalid("`max_tokens` is required; add it"));
    }
    let writer = Box::new(MessagesWriter::new(Stops::of(&request), hides_thinking, context));
    Ok(Call::new(vec![request], stream, writer))
}

/// For `count_tokens`, which has no `max_tokens`.
pub(crate) fn read_prompt(value: &Value) -> Result<Request, Error> {
    typed::parse::<Body>(value)?.into_request(Fields::of("body", value)?)
}

impl Body {
    fn into_request(self, fields: Fields<'_>) -> Result<Request, Error> {
        fields.refuse_unsupported(&STATEFUL)?;
        if fields.value("thread").is_some() {
            return Err(no_threads());
        }
        let turn_effort = content::effort_of_last_turn(&self.messages);
        let transcript = content::transcript(self.system.unwrap_or_default(), self.messages)?;
        let (next_turn, settings) = (transcript.next_turn(), fields.or(fields.object("parameters")?));
        let mut request = controls::read_for_agent(settings, transcript.into_messages(), "max_tokens", FIELDS)?;
        request.chat.next_turn = next_turn;
        request.chat.tools = self.tools.into_iter().flatten().map(Tool::into_function).collect::<Result<_, _>>()?;
        if let Some(choice) = self.tool_choice {
            choice.apply_to(&mut request.chat);
        }
        let OutputConfig { effort, format } = self.output_config.unwrap_or_default();
        if let Some(Format::JsonSchema { schema }) = format.or(self.output_format) {
            request.constraint = Some(Constraint::JsonSchema(schema.into()));
        }
        set_thinking(&mut request, self.thinking.map(|thinking| thinking.mode), turn_effort.or(effort));
        Ok(request)
    }
}

fn set_thinking(request: &mut Request, mode: Option<ThinkingMode>, effort: Option<String>) {
    let variables = &mut request.chat.variables;
    // Unless the caller has set some itself, or demands thinking, an endpoint that takes no variables is left to think as it likes.
    request.implied.chat_variables = variables.is_empty() && !matches!(mode, Some(ThinkingMode::Enabled));
    variables.extend(effort.map(|effort| ("reasoning_effort".to_owned(), effort.into())));
    let is_on = match mode {
        Some(ThinkingMode::Enabled) => true,
        Some(ThinkingMode::Disabled) => false,
        // Programs that have not asked for thinking take the first block for the text.
        None if variables.is_empty() => false,
        None | Some(ThinkingMode::Adaptive | ThinkingMode::BetweenTools) => return,
    };
    variables.insert("enable_thinking".to_owned(), is_on.into());
}

impl Tool {
    fn into_function(self) -> Result<Value, Error> {
        match (self.kind.filter(|kind| kind != "custom"), self.name, self.input_schema) {
            (Some(kind), ..) => Err(Error::invalid(format!(
                "the tool type `{}` is Anthropic's own, and no open model knows it; declare the tool with an \
                `input_schema`, or leave it out",
                shortened(&kind)
            ))),
            (None, Some(name), schema @ Some(_)) => {
                Ok(tools::function(&name, self.description.as_deref(), schema, self.strict == Some(true)))
            }
            _ => Err(Error::invalid("each of `tools` needs a `name` and an `input_schema`")),
        }
    }
}

impl ToolChoice {
    fn apply_to(self, chat: &mut ChatOptions) {
        chat.at_most_one_call = self.disable_parallel_tool_use == Some(true);
        chat.tool_choice = match self.mode {
            Mode::Auto => Choice::Auto,
            Mode::Any => Choice::Required,
            Mode::None => Choice::None,
            Mode::Tool { name } => Choice::Named(name),
        };
    }
}
