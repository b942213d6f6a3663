//! Holds an answer to a schema, a pattern, a grammar or its tools' schemas, by ruling out tokens.
//!
//! Each form that the answer may take is a grammar of its own, and so is the reasoning before it. [`GrammarMatcher`]
//! follows them side by side. What a grammar cannot express is left to [`OutputCheck`], on the finished answer.

mod arguments;
mod calls;
mod check;
mod compiler;
mod gbnf;
mod lark;
mod matcher;
mod pattern;
mod references;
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
use self::lark::{ANY_TEXT, Lark, any_of, literal};
use self::matcher::ReasoningMatcher;
use self::schema::Enforceable;
use crate::input::lanes::Caller;
use crate::syntax::{Body, CallSyntax, Layout, Reasoning};
use crate::text::Text;

/// Whether any of the answer is held to a grammar.
pub(crate) fn is_needed(request: &Request, layout: &Layout) -> bool {
    let chat = &request.chat;
    let holds_calls =
        demands_call(chat) || chat.allowed_tools.is_some() || chat.callable().iter().any(|tool| tool.is_strict);
    request.constraint.is_some() || layout.call_syntax().is_some() && (holds_calls || layout.is_taught)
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
        let mut builder = Builder { compiler, text, layout, caller, check: OutputCheck::default() };
        let chat = &request.chat;
        let mut answers = Vec::new();
        match (layout.call_syntax(), &request.constraint) {
            // A call that is demanded wins over a constraint on the text.
            (Some(syntax), _) if demands_call(chat) => answers.push(builder.calls(chat, syntax, |_| true, false)?),
            (Some(syntax), None) if layout.is_taught => {
                answers.push(builder.calls_held_if_possible(chat, syntax, true)?)
            }
            (Some(syntax), None) => answers.push(builder.calls(chat, syntax, |tool| tool.is_strict, true)?),
            (Some(syntax), Some(constraint)) => {
                answers.push(builder.constraint(constraint)?);
                answers.push(builder.calls_held_if_possible(chat, syntax, false)?);
            }
            (None, Some(constraint)) => answers.push(builder.constraint(constraint)?),
            (None, None) => return Err(Error::bug()),
        }
        let reasoning = builder.reasoning()?;
        Ok((GrammarMatcher::new(reasoning, answers), builder.check))
    })
}

struct Builder<'a> {
    compiler: &'a Compiler,
    text: &'a Text,
    layout: &'a Layout,
    caller: &'a Caller,
    check: OutputCheck,
}

impl Builder<'_> {
    fn compile(&self, source: String) -> Result<Matcher, Error> {
        self.caller.check()?;
        self.compiler.compile(source)
    }

    /// An answer's text that fits `constraint`, with the markers that the model puts around its text.
    fn constraint(&mut self, constraint: &Constraint) -> Result<Matcher, Error> {
        let source = self.constraint_source(constraint)?;
        let markers = &self.layout.syntax.text;
        if markers.openings.is_empty() {
            return self.compile(source);
        }
        let mut lark = Lark::new(self.text);
        let opening = any_of(markers.openings.iter().map(|opening| lark.marker(opening)));
        let answer = lark.rule(&format!("%lark {{\n{source}\n}}"));
        let closing = markers.closing.as_ref().map(|closing| format!("({})?", lark.marker(closing)));
        self.compile(lark.finish(&format!(r"({opening} /\n/?)? {answer} {}", closing.unwrap_or_default())))
    }

    fn constraint_source(&mut self, constraint: &Constraint) -> Result<String, Error> {
        match constraint {
            Constraint::JsonSchema(schema) => {
                let enforceable = self.enforceable(schema)?;
                if enforceable.is_partial {
                    self.check.add_answer(schema)?;
                }
                Ok(format!("start: %json {}", enforceable.schema))
            }
            Constraint::Regex(pattern) => {
                let source = format!("start: {}", lark::regex(pattern, ""));
                if pattern::may_be_costly(pattern) {
                    self.compiler.rehearse(source.clone(), self.caller)?;
                }
                Ok(source)
            }
            Constraint::Choice(choices) if choices.is_empty() => {
                Err(Error::invalid("there is nothing to choose from; list at least one choice"))
            }
            Constraint::Choice(choices) => {
                let literals = Vec::from_iter(choices.iter().map(|choice| literal(choice)));
                Ok(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
            }
            Constraint::Grammar(source) => {
                compiler::check_size(source)?;
                let source = if gbnf::is_gbnf(source) { gbnf::to_lark(source)? } else { source.clone() };
                self.compiler.rehearse(source.clone(), self.caller)?;
                Ok(source)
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

    /// Calls that all fit their schemas, if those can be enforced. Only a strict tool has promised that its own can.
    fn calls_held_if_possible(
        &mut self,
        chat: &ChatOptions,
        syntax: &CallSyntax,
        allows_text: bool,
    ) -> Result<Matcher, Error> {
        let all_held = self.calls(chat, syntax, |_| true, allows_text);
        all_held.or_else(|_| self.calls(chat, syntax, |tool| tool.is_strict, allows_text))
    }

    /// Calls of the tools that may be called. The arguments of a tool that `is_held` fit its schema, and those of any
    /// other are an object. With `allows_text`, free text may come before the calls, or in their place.
    fn calls(
        &mut self,
        chat: &ChatOptions,
        syntax: &CallSyntax,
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
            let is_partial = enforceable.is_partial || !matches!(syntax.body, Body::Object(_) | Body::Json);
            if is_partial && (tool.is_strict || demands_call(chat)) {
                self.check.add_tool(tool.name, &schema).map_err(in_tool)?;
            }
            tools.push((tool.name, enforceable));
        }
        schema::check_total_properties(tools.iter().map(|(_, enforceable)| enforceable.num_properties).sum())?;
        let tools = Vec::from_iter(tools.into_iter().map(|(name, enforceable)| (name, enforceable.schema)));
        let allows_several = !chat.at_most_one_call && !matches!(chat.tool_choice, ToolChoice::Named(_));
        let grammar = CallGrammar::new(Lark::new(self.text), syntax, &tools, allows_several)?;
        self.compile(if allows_text { grammar.text_or_calls(&self.layout.syntax.text, chat) } else { grammar.calls() })
    }

    fn reasoning(&self) -> Result<Option<ReasoningMatcher>, Error> {
        let Some(markers) = self.layout.reasoning_syntax() else { return Ok(None) };
        let is_optional = self.layout.reasoning == Reasoning::Maybe;
        let mut lark = Lark::new(self.text);
        let opening = if is_optional { lark.marker(&markers.opening) } else { String::new() };
        let thought = lark.text_until(ANY_TEXT, "", &markers.closing);
        let source = lark.finish(&format!(r"{opening} {thought} /\n{{1,2}}/?"));
        Ok(Some(ReasoningMatcher { matcher: self.compile(source)?, is_optional }))
    }
}
