//! Chat templates, in a Jinja environment set up as transformers sets up its own.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};
use tailrace_core::{Error, Message};

const NAME: &str = "chat";
/// Instructions for one rendering: thousands of messages' worth, and well under a second.
const FUEL: u64 = 10_000_000;

pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    pub fn new(source: String, special_tokens: BTreeMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(refusal(message)));
        environment.add_function("strftime_now", strftime_now);
        // Jinja reads every kind of line end as `\n`.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, source).map_err(failed)?;
        Ok(Self { environment, special_tokens })
    }

    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let as_object = |message: &Message| {
            let known = [("role".to_owned(), json!(message.role)), ("content".to_owned(), json!(message.content))];
            known.into_iter().chain(message.extra.clone()).collect::<Map<_, _>>()
        };
        let messages: Vec<_> = messages.iter().map(as_object).collect();
        let mut context =
            json!({"messages": messages, "add_generation_prompt": true, "tools": null, "documents": null});
        for (name, token) in &self.special_tokens {
            context[name] = Value::from(token.as_str());
        }
        self.environment.get_template(NAME).and_then(|template| template.render(Serde(&context))).map_err(failed)
    }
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
        ChatTemplate::new(source.to_owned(), tokens)?.render(&[Message::new("user", "a < b")])
    }

    #[test]
    fn renders_as_jinja_does_for_transformers() {
        let lines = "{{ bos_token }}\n  {% for m in messages %}\n{{ m.role }}: {{ m['content'] }}\n  {% endfor %}\n";
        assert_eq!(render(lines).unwrap(), "<s>\nuser: a < b\n");
        assert_eq!(render(&lines.replace('\n', "\r\n")).unwrap(), "<s>\nuser: a < b\n");
        assert_eq!(render(r#"{{ " a b ".strip().title() }}"#).unwrap(), "A B");
        assert_eq!(render("{{ strftime_now('%Y') | length }}").unwrap(), "4");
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
