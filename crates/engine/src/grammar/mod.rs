//! Holds an answer to a schema, a pattern, a grammar or its tools' schemas, by ruling out tokens.
//!
//! Each form that the answer may take is a grammar of its own, and so is the reasoning before it. [`GrammarMatcher`]
//! follows them side by side. What a grammar cannot express is left to [`OutputCheck`], on the finished answer.

mod calls;
mod check;
mod compiler;
mod gbnf;
mod lark;
mod matcher;
mod pattern;
mod schema;
#[cfg(test)]
mod tests;

pub(crate) use check::OutputCheck;
pub(crate) use compiler::Compiler;
use llguidance::Matcher;
pub(crate) use matcher::GrammarMatcher;
use serde_json::{Value, json};
use tailrace_core::{ChatOptions, Constraint, Error, Function, Request, ToolChoice};

use self::calls::CallGrammar;
use self::compiler::{on_deep_stack, unusable};
use self::lark::literal;
use self::matcher::ReasoningMatcher;
use self::schema::Enforceable;
use crate::input::lanes::Caller;
use crate::reply::{CallForm, Layout, Reasoning};
use crate::text::Text;

/// Whether any of the answer is held to a grammar.
pub(crate) fn is_needed(request: &Request, layout: &Layout) -> bool {
    let chat = &request.chat;
    let holds_calls =
        demands_call(chat) || chat.allowed_tools.is_some() || chat.callable().iter().any(|tool| tool.is_strict);
    request.constraint.is_some() || layout.call_form.is_some() && holds_calls
}

fn demands_call(chat: &ChatOptions) -> bool {
    matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
}

pub(crate) fn compile(
    compiler: &Compiler,
    text: &Text,
    request: &Request,
    layout: &Layout,
    caller: &Caller,
) -> Result<(GrammarMatcher, OutputCheck), Error> {
    on_deep_stack(|| {
        let mut builder = Builder { compiler, text, caller, check: OutputCheck::default() };
        let chat = &request.chat;
        let mut answers = Vec::new();
        match (layout.call_form, &request.constraint) {
            // A call that is demanded wins over a constraint on the text.
            (Some(form), _) if demands_call(chat) => answers.push(builder.calls(chat, form, |_| true, false)?),
            (Some(form), None) => answers.push(builder.calls(chat, form, |tool| tool.is_strict, true)?),
            (Some(form), Some(constraint)) => {
                answers.push(builder.constraint(constraint)?);
                // Only a strict tool has promised a schema that can be enforced.
                let all_held = builder.calls(chat, form, |_| true, false);
                answers.push(all_held.or_else(|_| builder.calls(chat, form, |tool| tool.is_strict, false))?);
            }
            (None, Some(constraint)) => answers.push(builder.constraint(constraint)?),
            (None, None) => return Err(Error::bug()),
        }
        let reasoning = builder.reasoning(layout.reasoning)?;
        Ok((GrammarMatcher::new(reasoning, answers), builder.check))
    })
}

struct Builder<'a> {
    compiler: &'a Compiler,
    text: &'a Text,
    caller: &'a Caller,
    check: OutputCheck,
}

impl Builder<'_> {
    fn compile(&self, source: String) -> Result<Matcher, Error> {
        self.caller.check()?;
        self.compiler.compile(source)
    }

    fn constraint(&mut self, constraint: &Constraint) -> Result<Matcher, Error> {
        match constraint {
            Constraint::JsonSchema(schema) => {
                let enforceable = self.enforceable(schema)?;
                if enforceable.is_partial {
                    self.check.add_answer(schema)?;
                }
                self.compile(format!("start: %json {}", enforceable.schema))
            }
            Constraint::Regex(pattern) => {
                let source = format!("start: {}", lark::regex(pattern, ""));
                if pattern::may_be_costly(pattern) {
                    self.compiler.rehearse(source.clone(), self.caller)?;
                }
                self.compile(source)
            }
            Constraint::Choice(choices) if choices.is_empty() => {
                Err(Error::invalid("there is nothing to choose from; list at least one choice"))
            }
            Constraint::Choice(choices) => {
                let literals = Vec::from_iter(choices.iter().map(|choice| literal(choice)));
                self.compile(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
            }
            Constraint::Grammar(source) => {
                compiler::check_size(source)?;
                let source = if gbnf::is_gbnf(source) { gbnf::to_lark(source)? } else { source.clone() };
                self.compiler.rehearse(source.clone(), self.caller)?;
                self.compile(source)
            }
            _ => Err(unusable("this kind of constraint is not supported")),
        }
    }

    fn enforceable(&self, schema: &Value) -> Result<Enforceable, Error> {
        self.caller.check()?;
        let enforceable = Enforceable::of(schema)?;
        for pattern in &enforceable.costly_patterns {
            self.compiler
                .rehearse(format!("start: %json {}", json!({"type": "string", "pattern": pattern})), self.caller)?;
        }
        Ok(enforceable)
    }

    /// Calls of the tools that may be called. The arguments of a tool that `is_held` fit its schema, and those of any
    /// other are an object. With `allows_text`, free text may come before the calls, or in their place.
    fn calls(
        &mut self,
        chat: &ChatOptions,
        form: CallForm,
        is_held: fn(&Function<'_>) -> bool,
        allows_text: bool,
    ) -> Result<Matcher, Error> {
        let mut tools = Vec::new();
        for tool in chat.callable() {
            let mut schema = match tool.parameters {
                _ if !is_held(&tool) => json!({}),
                Value::Null => json!({"additionalProperties": false}),
                schema => schema.clone(),
            };
            if let Some(keywords) = schema.as_object_mut() {
                keywords.entry("type").or_insert("object".into());
            }
            let in_tool = |error: Error| Error::invalid(format!("in the tool `{}`, {error}", tool.name));
            let enforceable = self.enforceable(&schema).map_err(in_tool)?;
            if enforceable.is_partial && (tool.is_strict || demands_call(chat)) {
                self.check.add_tool(tool.name, &schema).map_err(in_tool)?;
            }
            tools.push((tool.name, enforceable));
        }
        schema::check_total_properties(tools.iter().map(|(_, enforceable)| enforceable.num_properties).sum())?;
        let grammar = CallGrammar {
            form,
            text: self.text,
            tools: tools.into_iter().map(|(name, enforceable)| (name, enforceable.schema)).collect(),
            allows_several: !chat.at_most_one_call && !matches!(chat.tool_choice, ToolChoice::Named(_)),
        };
        self.compile(if allows_text { grammar.text_or_calls(chat) } else { grammar.calls() })
    }

    fn reasoning(&self, reasoning: Reasoning) -> Result<Option<ReasoningMatcher>, Error> {
        let (markers, opening) = match reasoning {
            Reasoning::Never => return Ok(None),
            Reasoning::Maybe(markers) => (markers, Some(lark::marker(self.text, markers.open))),
            Reasoning::Begun(markers) => (markers, None),
        };
        let is_optional = opening.is_some();
        let thought = lark::text_through("thought", self.text, markers.close);
        let source = format!("start: {} thought /\\n{{1,2}}/?\n{thought}", opening.unwrap_or_default());
        Ok(Some(ReasoningMatcher { matcher: self.compile(source)?, is_optional }))
    }
}
