//! Function, custom and namespace tools, which a model is shown as one flat list of functions.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tailrace_core::{ChatOptions, Error, ToolChoice as Choice};

use crate::tools::{custom_function, function};

/// Each of its tools gets a copy of the name.
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Tool {
    Function {
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        strict: Option<bool>,
    },
    Custom {
        name: String,
        description: Option<String>,
        format: Option<Format>,
    },
    Namespace {
        name: String,
        description: Option<String>,
        tools: Vec<Tool>,
    },
    /// The caller would run it, but only OpenAI's models know how to call it.
    #[serde(
        rename = "shell",
        alias = "local_shell",
        alias = "apply_patch",
        alias = "computer",
        alias = "computer_use_preview"
    )]
    Native,
    /// One that OpenAI would run itself, such as `web_search`. Codex lists some unasked, so they are passed over.
    #[serde(other)]
    Hosted,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Format {
    Text,
    Grammar { syntax: String, definition: String },
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected auto, none, required, a function or custom tool with its name, or allowed_tools"
)]
pub(super) enum ToolChoice {
    Mode(Mode),
    Named(Reference),
    Allowed { mode: Mode, tools: Vec<Allowed> },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize)]
pub(super) struct Reference {
    name: String,
    namespace: Option<String>,
}

/// A hosted tool has no name.
#[derive(Deserialize)]
pub(super) struct Allowed {
    #[serde(flatten)]
    tool: Option<Reference>,
}

/// A tool as its caller knows it.
pub(super) struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub(super) struct Toolbox {
    functions: Vec<Value>,
    /// By the name that the model is shown.
    declared: HashMap<String, Declared>,
    /// The names that several tools have. In a namespace, those are shown with its name before them.
    ambiguous: HashSet<String>,
}

impl Toolbox {
    pub fn new(tools: impl Iterator<Item = Tool>) -> Result<Self, Error> {
        let mut flat = Vec::new();
        flatten(tools.collect(), None, &mut flat)?;
        let (mut toolbox, mut seen) = (Self::default(), HashSet::new());
        let names = flat.iter().map(|(declared, _)| &declared.name);
        toolbox.ambiguous = names.filter(|&name| !seen.insert(name)).cloned().collect();
        for (declared, mut function) in flat {
            let shown = toolbox.name_for_model(declared.namespace.as_deref(), &declared.name);
            function["function"]["name"] = shown.as_str().into();
            toolbox.functions.push(function);
            toolbox.declared.insert(shown, declared);
        }
        Ok(toolbox)
    }

    pub fn name_for_model(&self, namespace: Option<&str>, name: &str) -> String {
        match namespace.filter(|_| self.ambiguous.contains(name)) {
            Some(namespace) => format!("{namespace}__{name}"),
            None => name.to_owned(),
        }
    }

    /// `None` if the model has made the name up.
    pub fn called(&self, name: &str) -> Option<&Declared> {
        self.declared.get(name)
    }

    /// Moves the functions into `chat`. What is left can still tell whose a call is.
    pub fn offer(mut self, choice: Option<ToolChoice>, chat: &mut ChatOptions) -> Self {
        let shown = |tool: &Reference| self.name_for_model(tool.namespace.as_deref(), &tool.name);
        match choice {
            None => {}
            Some(ToolChoice::Mode(mode)) => chat.tool_choice = mode.into(),
            Some(ToolChoice::Named(tool)) => chat.tool_choice = Choice::Named(shown(&tool)),
            Some(ToolChoice::Allowed { mode, tools }) => {
                chat.tool_choice = mode.into();
                chat.allowed_tools = Some(tools.iter().flat_map(|allowed| &allowed.tool).map(shown).collect());
            }
        }
        chat.tools = std::mem::take(&mut self.functions);
        self
    }
}

impl From<Mode> for Choice {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Auto => Self::Auto,
            Mode::None => Self::None,
            Mode::Required => Self::Required,
        }
    }
}

fn flatten(tools: Vec<Tool>, namespace: Option<&str>, flat: &mut Vec<(Declared, Value)>) -> Result<(), Error> {
    for tool in tools {
        let (function, name, is_custom) = match tool {
            Tool::Function { name, description, parameters, strict } => {
                (function(&name, description.as_deref(), parameters, strict == Some(true)), name, false)
            }
            Tool::Custom { name, description, format } => {
                (custom(&name, &description.unwrap_or_default(), format), name, true)
            }
            Tool::Namespace { name, .. } if name.len() > MAX_NAMESPACE_BYTES => {
                return Err(Error::invalid(format!(
                    "a namespace's `name` may have {MAX_NAMESPACE_BYTES} bytes; shorten it"
                )));
            }
            Tool::Namespace { name, description, tools } => {
                let first = flat.len();
                flatten(tools, Some(&name), flat)?;
                // Said once, it costs its tokens once.
                if let Some((about, (_, tool))) = description.zip(flat.get_mut(first)) {
                    let own = tool["function"]["description"].as_str().unwrap_or_default();
                    tool["function"]["description"] = format!("{about}\n\n{own}").trim().into();
                }
                continue;
            }
            Tool::Native => {
                return Err(Error::invalid(
                    "the tool types `shell`, `local_shell`, `apply_patch` and `computer` are OpenAI's own, and no open \
                    model knows them; declare the tool as a `function`, or leave it out",
                ));
            }
            Tool::Hosted => continue,
        };
        flat.push((Declared { name, namespace: namespace.map(str::to_owned), is_custom }, function));
    }
    Ok(())
}

/// Only a pattern can be enforced inside a call. Codex's patches have a Lark grammar, so that is shown to the model.
fn custom(name: &str, description: &str, format: Option<Format>) -> Value {
    match format {
        Some(Format::Grammar { syntax, definition }) if syntax == "regex" => {
            custom_function(name, description, Some(&definition))
        }
        Some(Format::Grammar { definition, .. }) => {
            custom_function(name, &format!("{description}\n\nThe input must follow this grammar:\n{definition}"), None)
        }
        _ => custom_function(name, description, None),
    }
}
