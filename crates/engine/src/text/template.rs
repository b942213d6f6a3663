//! Chat templates, in a Jinja environment set up as transformers sets up its own.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};
use tailrace_core::{ChatOptions, Error, Message, NextTurn};

use super::{filters, operators, python};

const NAME: &str = "chat";
/// Clients and templates each use one of these keys for a message's reasoning.
pub(super) const REASONING_KEYS: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];
/// The instructions that one rendering may take: thousands of messages' worth, and well under a second.
const FUEL: u64 = 10_000_000;

/// This marks where a message that is to be continued ends. The space shows whether the template trims.
const OPEN_END: &str = "\u{e000}open end\u{e000} ";

/// This stands for a picture in a message's text, until the template is given the message as a list of parts.
pub(super) const IMAGE_MARK: &str = "\u{e000}image\u{e000}";

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: BTreeMap<String, String>,
    /// The variables that the template reads and does not set.
    inputs: HashSet<String>,
    /// The template was written for a processor, and shows a message's text only if that is a list of parts.
    needs_parts: bool,
}

impl ChatTemplate {
    pub fn new(source: String, special_tokens: BTreeMap<String, String>) -> Result<Self, Error> {
        if source.trim().is_empty() {
            return Err(Error::invalid("the chat template is empty; give --chat-template a Jinja template"));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?;
        environment.set_syntax(syntax.clone());
        environment.set_fuel(Some(FUEL));
        filters::install(&mut environment);
        environment.add_function("raise_exception", |message: &minijinja::Value| {
            Err::<String, _>(refusal(python::to_text(message)))
        });
        environment.add_function("strftime_now", strftime_now);
        environment.add_test("iterable", python::is_iterable);
        environment.add_test("sequence", python::is_sequence);
        // Jinja reads every kind of line end as `\n`.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = operators::rewrite(&without_generation_tags(&source), NAME, syntax).map_err(failed)?;
        environment.add_template_owned(NAME, source).map_err(failed)?;
        let inputs = environment.get_template(NAME).map_err(failed)?.undeclared_variables(false);
        let mut template = Self { environment, special_tokens, inputs, needs_parts: false };
        if !template.shows_text() {
            template.needs_parts = true;
            template.needs_parts = template.shows_text();
        }
        Ok(template)
    }

    fn shows_text(&self) -> bool {
        const SAMPLE: &str = "5647382910";
        self.render(&[Message::new("user", SAMPLE)], &ChatOptions::default()).is_ok_and(|text| text.contains(SAMPLE))
    }

    pub fn render(&self, messages: &[Message], chat: &ChatOptions) -> Result<String, Error> {
        let mut messages = Vec::from_iter(messages.iter().map(as_object));
        let is_continued = chat.next_turn == NextTurn::Continued;
        if let Some(Value::String(content)) =
            messages.last_mut().filter(|_| is_continued).map(|last| &mut last["content"])
        {
            *content += OPEN_END;
        }
        for content in messages.iter_mut().map(|message| &mut message["content"]) {
            if let Some(text) = content.as_str().filter(|text| self.needs_parts || text.contains(IMAGE_MARK)) {
                *content = as_parts(text);
            }
        }
        let mut context = Map::from_iter(self.special_tokens.iter().map(|(name, token)| (name.clone(), json!(token))));
        context.insert("documents".to_owned(), Value::Null);
        context.extend(self.own_variables(&chat.tools));
        context.extend(chat.variables.clone());
        let mut context = Value::Object(context);
        context["messages"] = messages.into();
        context["tools"] = json!(Some(&chat.tools).filter(|tools| !tools.is_empty()));
        context["add_generation_prompt"] = (chat.next_turn == NextTurn::Assistant).into();
        let text = self
            .environment
            .get_template(NAME)
            .and_then(|template| template.render(Serde(&context)))
            .map_err(failed)?;
        match text.rsplit_once(OPEN_END.trim_end()) {
            _ if !is_continued => Ok(text),
            Some((before, after)) => Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned()),
            None => {
                Err(Error::invalid("the model's chat template leaves out the last message, so it cannot be continued"))
            }
        }
    }

    /// The variables of its own that a template expects from its caller, where others read `tools` or the clock.
    fn own_variables(&self, tools: &[Value]) -> Vec<(String, Value)> {
        let reads = |name: &str| self.inputs.contains(name);
        let mut variables = Vec::new();
        if reads("xml_tools") && !reads("tools") {
            // SmolLM3, as it was first published.
            variables.push(("xml_tools", json!(tools)));
        }
        if reads("functions") && reads("datetime") {
            // FireFunction.
            let functions = Value::from_iter(tools.iter().map(|tool| tool["function"].clone()));
            variables.push(("functions", format!("{functions:#}").into()));
            variables.push(("datetime", chrono::Local::now().format("%b %d %Y").to_string().into()));
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

fn as_object(message: &Message) -> Value {
    let mut fields = json!({"role": message.role, "content": message.content});
    message.extra.iter().for_each(|(key, value)| fields[key] = value.clone());
    if let Some(reasoning) = REASONING_KEYS.iter().find_map(|&key| message.extra.get(key)?.as_str()) {
        // gpt-oss's template writes a message of reasoning wherever it finds the key.
        let keys = REASONING_KEYS.iter().filter(|&&key| key != "thinking" || !reasoning.is_empty());
        for &key in keys.filter(|&&key| !message.extra.get(key).is_some_and(Value::is_string)) {
            fields[key] = reasoning.into();
        }
    }
    fields
}

fn as_parts(content: &str) -> Value {
    let parts = content.split(IMAGE_MARK).enumerate().flat_map(|(index, text)| {
        let is_shown = !text.is_empty() || content.is_empty();
        [(index > 0).then(|| json!({"type": "image"})), is_shown.then(|| json!({"type": "text", "text": text}))]
    });
    parts.flatten().collect()
}

/// transformers uses these blocks to mark an answer for training. They render as their content.
fn without_generation_tags(source: &str) -> String {
    let replaced = source.split_inclusive("{%").map(|piece| {
        match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => piece.replacen("generation", "with", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.to_owned(),
        }
    });
    replaced.collect()
}

fn strftime_now(format: String) -> Result<String, minijinja::Error> {
    let mut now = String::new();
    write!(now, "{}", chrono::Local::now().format(&format))
        .map_err(|_| refusal(format!("bad time format `{format}`")))?;
    Ok(now)
}

fn refusal(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

fn failed(error: minijinja::Error) -> Error {
    Error::invalid(format!("the model's chat template failed: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        let tokens = [("bos_token".to_owned(), "<s>".to_owned())].into();
        ChatTemplate::new(source.to_owned(), tokens)?.render(&[Message::new("user", "a < b")], &ChatOptions::default())
    }

    #[test]
    fn renders_as_jinja_does_for_transformers() {
        let lines = "{{ bos_token }}\n  {% for m in messages %}\n{{ m.role }}: {{ m['content'] }}\n  {% endfor %}\n";
        assert_eq!(render(lines).unwrap(), "<s>\nuser: a < b\n");
        assert_eq!(render(&lines.replace('\n', "\r\n")).unwrap(), "<s>\nuser: a < b\n");
        assert_eq!(render(r#"{{ " a b ".strip().title() }}"#).unwrap(), "A B");
        assert_eq!(render("{{ strftime_now('%Y') | length }}").unwrap(), "4");
    }

    /// `tests/reference/templates.py` rendered these with transformers.
    #[test]
    fn renders_byte_for_byte_as_transformers_does() {
        let file: Value = serde_json::from_str(include_str!("../../tests/templates.json")).unwrap();
        let message = |value: &Value| {
            let mut message = Message::new(value["role"].as_str().unwrap(), value["content"].as_str().unwrap());
            message.extra = value.as_object().unwrap().clone();
            message
        };
        for case in file["cases"].as_array().unwrap() {
            let chat_of = |key: &str| {
                Vec::from_iter(case.get(key).unwrap_or(&file[key]).as_array().into_iter().flatten().cloned())
            };
            let mut chat = ChatOptions::default();
            (chat.tools, chat.variables) = (chat_of("tools"), file["variables"].as_object().unwrap().clone());
            chat.next_turn = if case["continues"] == true { NextTurn::Continued } else { NextTurn::Assistant };
            let template = ChatTemplate::new(case["template"].as_str().unwrap().to_owned(), BTreeMap::new()).unwrap();
            let rendered = template.render(&Vec::from_iter(chat_of("messages").iter().map(message)), &chat);
            assert_eq!(rendered.as_deref(), Ok(case["expected"].as_str().unwrap()), "{}", case["template"]);
        }
    }

    #[test]
    fn a_failure_gives_its_reason() {
        assert!(
            render("{{ raise_exception('roles must alternate') }}")
                .unwrap_err()
                .message()
                .contains("roles must alternate")
        );
        assert!(render("{% if %}").unwrap_err().message().contains("syntax error"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(endless).unwrap_err().message().contains("fuel"));
    }
}
