//! Holds an answer to a schema, a pattern or a form of tool call, by ruling out tokens.

use std::fmt::Write;
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use tailrace_core::{ChatOptions, Constraint, Error, Request, ToolChoice};

use crate::reply::CallForm;
use crate::text::Text;

/// Of a schema, a pattern, a list of choices, or all tools together.
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// llguidance follows a schema's references by recursion, up to 50,000 of them. Only what it uses is ever touched.
const COMPILER_STACK_BYTES: usize = 512 << 20;
const QUOTED_CHARS: usize = 300;

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.0.greedy_tokenize(bytes)
    }

    /// So the model chooses even how a forced text is cut into tokens.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// Takes a moment to make for a large vocabulary, so it is made when it is first needed.
pub(crate) struct Grammars(ParserFactory);

impl Grammars {
    pub fn new(text: &Text, vocab_size: usize) -> Result<Self, Error> {
        let end_ids = Vec::from_iter(text.end_ids().iter().copied().filter(|&id| (id as usize) < vocab_size));
        let &first_end = end_ids
            .first()
            .ok_or_else(|| Error::invalid("this model has no end token, which a constrained answer needs"))?;
        let spelled = |id: u32| match text.is_special(id) || end_ids.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], text.spelling(id)].concat(),
            false if text.spelling(id).contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            false => text.spelling(id).to_vec(),
        };
        let words = Vec::from_iter((0..vocab_size as u32).map(spelled));
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size as u32, first_end), &words).with_eos_tokens(&end_ids);
        let mut factory = ParserFactory::new_simple(&(Arc::new(Vocabulary(trie)) as TokEnv)).map_err(unusable)?;
        factory.quiet();
        Ok(Self(factory))
    }

    /// The grammar applies from the start, or else once the model has written `after`.
    pub fn guide(&self, grammar: TopLevelGrammar, after: Option<u32>) -> Result<Guide, Error> {
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(grammar));
            // Some faults show only now.
            matcher.compute_mask_or_eos().map_err(unusable)?;
            Ok(Guide { matcher, after })
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(unusable)?.join().map_err(|_| unusable("compiling it failed"))?
        })
    }
}

fn summary(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    text.lines().next().unwrap_or_default().chars().take(QUOTED_CHARS).collect()
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the schema or pattern cannot be used: {}", summary(error)))
}

/// One answer's place in its grammar.
pub(crate) struct Guide {
    matcher: Matcher,
    after: Option<u32>,
}

impl Guide {
    pub fn has_begun(&self) -> bool {
        self.after.is_none()
    }

    /// `None` if any token may come next.
    pub fn allowed(&mut self) -> Result<Option<SimpleVob>, Error> {
        self.after.is_none().then(|| self.matcher.compute_mask_or_eos()).transpose().map_err(broken)
    }

    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        if self.after.is_none() {
            return self.matcher.consume_token(token).map_err(broken);
        }
        self.after.take_if(|after| *after == token);
        Ok(())
    }
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the schema or pattern could not be followed: {}", summary(error)))
}

pub(crate) fn demands_call(request: &Request) -> bool {
    matches!(request.chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
}

/// What a request holds its answer to, if anything. A call that is demanded wins over a constraint on the text.
pub(crate) fn of(request: &Request, form: Option<CallForm>, text: &Text) -> Result<Option<TopLevelGrammar>, Error> {
    let (source, make): (_, fn(String) -> _) = match (form.filter(|_| demands_call(request)), &request.constraint) {
        (Some(form), _) => (calls(&request.chat, form, text)?, TopLevelGrammar::from_lark),
        (None, None) => return Ok(None),
        (_, Some(Constraint::JsonSchema(schema))) => {
            (format!("start: {}", json_rule(schema.clone())?), TopLevelGrammar::from_lark)
        }
        (_, Some(Constraint::Regex(pattern))) => (pattern.clone(), |pattern| TopLevelGrammar::from_regex(&pattern)),
        (_, Some(Constraint::Choice(choices))) if !choices.is_empty() => {
            let literals = Vec::from_iter(choices.iter().map(|choice| literal(choice)));
            (format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")), TopLevelGrammar::from_lark)
        }
        _ => return Err(Error::invalid("there is nothing to choose from; list at least one choice")),
    };
    if source.len() > MAX_GRAMMAR_BYTES {
        return Err(unusable(format!("it is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20)));
    }
    Ok(Some(make(source)))
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn json_rule(mut schema: Value) -> Result<String, Error> {
    let fields = schema.as_object_mut().ok_or_else(|| unusable("a JSON schema must be an object"))?;
    // With free white space, a small model may write nothing else.
    fields
        .entry("x-guidance")
        .or_insert(json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"}));
    Ok(format!("%json {schema}"))
}

/// Calls of the allowed tools, as the model's own template would write them.
fn calls(chat: &ChatOptions, form: CallForm, text: &Text) -> Result<String, Error> {
    let marker = |marker: &str| {
        text.id_of(marker).filter(|&id| text.is_special(id)).map_or_else(|| literal(marker), |id| format!("<[{id}]>"))
    };
    let named = if let ToolChoice::Named(name) = &chat.tool_choice { Some(name.as_str()) } else { None };
    let (mut rules, mut bodies) = (String::new(), Vec::new());
    for (index, (name, schema)) in
        chat.functions().filter(|(name, _)| named.is_none_or(|named| named == *name)).enumerate()
    {
        let mut schema = if schema.is_null() { json!({"additionalProperties": false}) } else { schema.clone() };
        schema.as_object_mut().into_iter().for_each(|fields| _ = fields.entry("type").or_insert("object".into()));
        _ = writeln!(rules, "arguments{index}: {}", json_rule(schema)?);
        let opening = |key: &str| literal(&format!("{{\"name\": {}, \"{key}\": ", literal(name)));
        bodies.push(match form {
            CallForm::Hermes | CallForm::MistralList => format!("{} arguments{index} \"}}\"", opening("arguments")),
            CallForm::Llama => format!("{} arguments{index} \"}}\"", opening("parameters")),
            CallForm::MistralNamed => format!("{} {} arguments{index}", literal(name), marker(CallForm::ARGUMENTS)),
        });
    }
    let more = |rule: &str| if chat.at_most_one_call || named.is_some() { String::new() } else { format!("({rule})*") };
    let [open, close] = form.markers().map(marker);
    let start = match form {
        CallForm::Hermes => format!("call {}\ncall: {open} \"\\n\" body \"\\n\" {close}", more("\"\\n\" call")),
        CallForm::Llama => "body".to_owned(),
        CallForm::MistralList => format!("{open} \" \"? \"[\" body {} \"]\"", more("\", \" body")),
        CallForm::MistralNamed => format!("{open} body {}", more(&format!("{open} body"))),
    };
    Ok(format!("start: {start}\nbody: {}\n{rules}", bodies.join(" | ")))
}
