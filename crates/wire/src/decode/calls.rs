//! Finds the tool call that each streamed fragment belongs to.
//!
//! OpenAI gives each call an `index` of its own, and an `id` and a name in its first fragment. Other servers leave
//! out the index or the id, give all calls the same one, repeat the name, or make up an id for every fragment.

use std::borrow::Cow;

use tailrace_core::ToolCall;

use super::DecodeError;
use super::extra::keep;
use super::json::Json;

const MAX_CALLS: usize = 4096;

/// An answer's calls so far. They are numbered from 0, whatever the endpoint numbers them.
#[derive(Default)]
pub(super) struct Calls(Vec<Call>);

/// What the endpoint has said of a call.
#[derive(Default)]
struct Call {
    index: Option<usize>,
    id: String,
    name: String,
    arguments: Nesting,
}

/// Whatever it does not state is empty.
#[derive(Default)]
struct Fragment<'a> {
    index: Option<usize>,
    id: Cow<'a, str>,
    name: Cow<'a, str>,
    arguments: Cow<'a, str>,
}

impl<'a> Fragment<'a> {
    fn of_function(function: Json<'a>) -> Self {
        // Older releases of TGI say `parameters`, and they and others send an object in place of its text.
        let [name, arguments, parameters] = function.pick(["name", "arguments", "parameters"]);
        let arguments = arguments.or(parameters).map(|given| given.string().unwrap_or(given.source().into()));
        Self {
            name: name.and_then(Json::string).unwrap_or_default(),
            arguments: arguments.unwrap_or_default(),
            ..Self::default()
        }
    }
}

impl Calls {
    /// Reads an item of `tool_calls`. One that `is_whole` continues no other.
    pub fn read(&mut self, item: Json<'_>, is_whole: bool) -> Result<ToolCall, DecodeError> {
        let [index, id, function] = item.pick(["index", "id", "function"]);
        let fragment = Fragment {
            index: index.and_then(Json::number),
            id: id.and_then(Json::word).unwrap_or_default(),
            ..Fragment::of_function(function.unwrap_or(item))
        };
        let mut part = self.add(fragment, is_whole)?;
        let is_first = !part.id.is_empty();
        for (key, value) in item.entries().filter(|(_, value)| !value.is_empty()) {
            match key {
                "index" | "id" | "function" | "name" | "arguments" | "parameters" => {}
                "type" if !is_first || value.string().is_some_and(|kind| kind == "function") => {}
                _ => keep(&mut part.extra, key, value)?,
            }
        }
        Ok(part)
    }

    /// Reads the `function_call` that came before `tool_calls`, of which an answer has one.
    pub fn read_function_call(&mut self, function: Json<'_>, is_whole: bool) -> Result<ToolCall, DecodeError> {
        self.add(Fragment { index: Some(0), ..Fragment::of_function(function) }, is_whole)
    }

    fn add(&mut self, fragment: Fragment<'_>, is_whole: bool) -> Result<ToolCall, DecodeError> {
        let continued = if is_whole { None } else { self.continued_by(&fragment) };
        let mut part = ToolCall { index: continued.unwrap_or(self.0.len()), ..ToolCall::default() };
        if continued.is_none() {
            if self.0.len() == MAX_CALLS {
                return Err(DecodeError::Unsupported(format!("more than {MAX_CALLS} tool calls")));
            }
            part.id = if fragment.id.is_empty() { format!("call_{}", part.index) } else { fragment.id.to_string() };
            self.0.push(Call { index: fragment.index, ..Call::default() });
        }
        let call = &mut self.0[part.index];
        if call.id.is_empty() {
            call.id = fragment.id.into_owned();
        }
        if fragment.name != call.name {
            call.name += &fragment.name;
            part.name = fragment.name.into_owned();
        }
        call.arguments.follow(&fragment.arguments);
        part.arguments = fragment.arguments.into_owned();
        Ok(part)
    }

    /// The call that a fragment goes on with, unless it begins one.
    fn continued_by(&self, fragment: &Fragment<'_>) -> Option<usize> {
        let has_its_index = |call: &Call| fragment.index.is_none() || call.index == fragment.index;
        let has_its_id = |call: &Call| !fragment.id.is_empty() && call.id == fragment.id;
        let latest = |fits: &dyn Fn(&Call) -> bool| self.0.iter().rposition(fits);
        let place = latest(&|call| has_its_index(call) && has_its_id(call))
            .or_else(|| latest(&has_its_index))
            .or_else(|| latest(&|call| has_its_id(call) && fragment.name.is_empty()))?;

        let call = &self.0[place];
        let has_new_id = !fragment.id.is_empty() && !call.id.is_empty() && fragment.id != call.id;
        let begins_a_call = if fragment.name.is_empty() || call.name.is_empty() {
            has_new_id && fragment.index.is_none() && (call.arguments.is_closed() || fragment.arguments.is_empty())
        } else if has_new_id {
            true
        } else if fragment.name == call.name {
            // After whole arguments, the same name with none may be a closing repeat, if an id or an index ties it.
            let is_tied = fragment.index.is_some() || has_its_id(call);
            call.arguments.is_closed() && (!fragment.arguments.trim().is_empty() || !is_tied)
        } else {
            // Before the arguments, more of the name may still come.
            call.arguments.has_begun || fragment.index.is_none() && !has_its_id(call)
        };
        (!begins_a_call).then_some(place)
    }
}

/// How deep in their brackets a call's arguments are, without keeping them.
#[derive(Default)]
struct Nesting {
    has_begun: bool,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    fn follow(&mut self, text: &str) {
        for byte in text.bytes() {
            self.has_begun |= !byte.is_ascii_whitespace();
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
        }
    }

    fn is_closed(&self) -> bool {
        self.has_begun && self.depth == 0 && !self.is_in_string
    }
}
