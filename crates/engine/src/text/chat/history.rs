//! Fits a chat to what its template can lay out, so that any history can be sent and no message vanishes.
//!
//! A chat that the template shows whole is left as it is. Any other gets the fewest [`REPAIRS`] with which it is shown
//! whole. To see what is shown, the template is run on an outline of the chat, with a number in place of each text.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use tailrace_core::{ChatOptions, Error, Message};

use crate::text::template::{ChatTemplate, REASONING_KEYS};

/// This stands before each number of an outline. Digits come through `tojson`, `trim` and `upper` unchanged.
const MARK: &str = "9081726354";
const MARK_DIGITS: usize = 7;

#[derive(Clone, PartialEq)]
pub(super) struct Chat {
    pub messages: Vec<Message>,
    pub options: ChatOptions,
}

pub(super) type Repair = fn(&mut Chat);

/// The repairs, from the mildest on. Each one's comment says which templates need it.
const REPAIRS: [Repair; 12] = [
    complete_tools,
    open_objects,
    blank_reasoning,
    reasoning_into_text,
    shorten_call_ids,
    wrap_broken_arguments,
    one_call_a_turn,
    one_system_message,
    alternate_roles,
    system_as_user,
    calls_as_text,
    // The last repair may have left neighbours of one role.
    alternate_roles,
];

pub(super) fn fit(template: &ChatTemplate, chat: Chat) -> Result<Chat, Error> {
    let outline = Outline::of(&chat);
    let Err(fault) = outline.show(template, &[]) else { return Ok(chat) };
    // A template that has run out of fuel would only do so again.
    let is_hopeless = matches!(&fault, Fault::Failed(error) if error.message().contains("fuel"));
    match (if is_hopeless { None } else { outline.fewest_repairs(template) }, fault) {
        (Some(repairs), _) => Ok(repaired(chat, &repairs)),
        (None, Fault::LeftOut(index)) => Err(Error::invalid(format!(
            "the model's chat template leaves out message {index}, of the role `{}`; send its text in another \
            message, or give --chat-template",
            chat.messages[index].role
        ))),
        // The real chat gives the template's own reason, or passes if it was the outline that the template disliked.
        (None, Fault::Failed(_) | Fault::Reordered) => Ok(chat),
    }
}

/// The chat fitted to its template, but only if that would otherwise move a system message.
pub(super) fn in_order(template: &ChatTemplate, chat: Chat) -> Option<Chat> {
    let outline = Outline::of(&chat);
    let is_reordered = matches!(outline.show(template, &[]), Err(Fault::Reordered));
    let repairs = is_reordered.then(|| outline.fewest_repairs(template))??;
    Some(repaired(chat, &repairs))
}

fn repaired(mut chat: Chat, repairs: &[Repair]) -> Chat {
    repairs.iter().for_each(|repair| repair(&mut chat));
    chat
}

enum Fault {
    Failed(Error),
    /// The template leaves out the message with this index.
    LeftOut(usize),
    /// It moves a later system message to the start, of a chat that is to keep its order.
    Reordered,
}

struct Outline {
    chat: Chat,
    /// For each number that must be shown, the index of its message.
    owners: Vec<usize>,
}

impl Outline {
    fn of(chat: &Chat) -> Self {
        let mut chat = chat.clone();
        let mut owners = Vec::new();
        for (index, message) in chat.messages.iter_mut().enumerate() {
            let mut mark = || {
                owners.push(index);
                format!("{MARK}{:0MARK_DIGITS$}", owners.len() - 1)
            };
            let mut has_calls = false;
            for function in functions(message) {
                has_calls = true;
                let name = function["name"].as_str().unwrap_or_default();
                function["name"] = format!("{name}{}", mark()).into();
            }
            // Templates that drop the text beside a call do as their models were trained. A template's own role, such as
            // Granite's `control`, may be no text at all.
            let is_text = ["system", "developer", "user", "assistant", "tool"].contains(&message.role.as_str());
            if is_text && !has_calls && !message.content.trim().is_empty() {
                message.content = mark();
            }
        }
        Self { chat, owners }
    }

    fn show(&self, template: &ChatTemplate, repairs: &[Repair]) -> Result<(), Fault> {
        let chat = repaired(self.chat.clone(), repairs);
        let text = template.render(&chat.messages, &chat.options).map_err(Fault::Failed)?;
        let number = |after: &str| after.get(..MARK_DIGITS)?.parse::<usize>().ok();
        let in_order = Vec::from_iter(text.split(MARK).skip(1).filter_map(number));
        let shown = HashSet::<_>::from_iter(&in_order);
        match (0..self.owners.len()).find(|number| !shown.contains(number)) {
            Some(number) => Err(Fault::LeftOut(self.owners[number])),
            None if chat.options.keeps_order && self.moves_a_system_message(&in_order) => Err(Fault::Reordered),
            None => Ok(()),
        }
    }

    /// Whether a system message is shown ahead of an earlier message of another role.
    fn moves_a_system_message(&self, shown: &[usize]) -> bool {
        let mut last_system = None;
        shown.iter().filter_map(|&number| self.owners.get(number)).any(|&index| {
            let is_system = is_system(&self.chat.messages[index]);
            last_system = last_system.max(is_system.then_some(index));
            !is_system && last_system > Some(index)
        })
    }

    /// Adds repairs in order until the chat is shown whole, and then takes back each that it can do without.
    fn fewest_repairs(&self, template: &ChatTemplate) -> Option<Vec<Repair>> {
        let mut chosen = Vec::new();
        let mut chat = self.chat.clone();
        REPAIRS.iter().find(|&&repair| {
            let before = chat.clone();
            repair(&mut chat);
            let has_effect = chat != before;
            chosen.extend(has_effect.then_some(repair));
            has_effect && self.show(template, &chosen).is_ok()
        })?;
        for index in (0..chosen.len() - 1).rev() {
            let repair = chosen.remove(index);
            if self.show(template, &chosen).is_err() {
                chosen.insert(index, repair);
            }
        }
        Some(chosen)
    }
}

fn calls(message: &mut Message) -> impl Iterator<Item = &mut Value> {
    let calls = message.extra.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().filter(|call| call.is_object())
}

fn functions(message: &mut Message) -> impl Iterator<Item = &mut Value> {
    calls(message).filter_map(|call| call.get_mut("function")).filter(|function| function.is_object())
}

pub(super) fn has_calls(message: &Message) -> bool {
    message.extra.contains_key("tool_calls")
}

pub(super) fn is_system(message: &Message) -> bool {
    ["system", "developer"].contains(&message.role.as_str())
}

pub(super) fn append(content: &mut String, more: &str) {
    if !content.is_empty() && !more.is_empty() {
        *content += "\n\n";
    }
    *content += more;
}

/// Hermes's templates need each tool's description and parameters, which OpenAI leaves optional.
fn complete_tools(chat: &mut Chat) {
    let functions = chat.options.tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut());
    for function in functions {
        function.entry("description").or_insert("".into());
        if let Value::Object(schema) = function.entry("parameters").or_insert(json!({"type": "object"})) {
            schema.entry("properties").or_insert(json!({}));
        }
    }
}

/// Command R+'s template needs each object among a tool's parameters to say whether it may have other properties.
fn open_objects(chat: &mut Chat) {
    let mut unvisited = Vec::from_iter(&mut chat.options.tools);
    while let Some(value) = unvisited.pop() {
        let Value::Object(fields) = value else { continue };
        if fields.get("type").is_some_and(|kind| kind == "object") {
            fields.entry("additionalProperties").or_insert(true.into());
        }
        unvisited.extend(fields.values_mut());
    }
}

/// K2-Horizon's template needs reasoning in each of the assistant's messages.
pub(super) fn blank_reasoning(chat: &mut Chat) {
    for message in chat.messages.iter_mut().filter(|message| message.role == "assistant") {
        if !REASONING_KEYS.iter().any(|&key| message.extra.get(key).is_some_and(Value::is_string)) {
            message.extra.insert("reasoning_content".to_owned(), "".into());
        }
    }
}

/// gpt-oss's template takes reasoning or text beside a call, and shows either as reasoning.
fn reasoning_into_text(chat: &mut Chat) {
    for message in chat.messages.iter_mut().filter(|message| has_calls(message) && !message.content.is_empty()) {
        let given = REASONING_KEYS.map(|key| message.extra.shift_remove(key));
        let mut text = given.iter().flatten().find_map(Value::as_str).unwrap_or_default().to_owned();
        append(&mut text, &message.content);
        message.content = text;
    }
}

/// DeepSeek V3's template writes the calls only of a message whose text is null.
pub(super) fn null_text_beside_calls(chat: &mut Chat) {
    for message in chat.messages.iter_mut().filter(|message| has_calls(message)) {
        message.extra.insert("content".to_owned(), Value::Null);
    }
}

/// Mistral's templates take only ids of nine letters and digits.
fn shorten_call_ids(chat: &mut Chat) {
    renumber_calls(chat, |_, index| format!("call{:05}", (index + 1) % 100_000));
}

/// Kimi's templates write no name but the one in the call's id.
pub(super) fn name_call_ids(chat: &mut Chat) {
    renumber_calls(chat, |name, index| format!("functions.{name}:{index}"));
}

/// Gives each call and its result the `id` for its tool and its index in the chat. A result also gets its tool's name.
fn renumber_calls(chat: &mut Chat, id: fn(&str, usize) -> String) {
    // From a call's own id to its new one and its tool.
    let mut renamed = HashMap::new();
    let mut indexes = 0..;
    let mut fresh_id = |name: &str| Value::from(id(name, indexes.next().unwrap_or_default()));
    for message in &mut chat.messages {
        for call in calls(message) {
            let id = fresh_id(call["function"]["name"].as_str().unwrap_or_default());
            renamed.insert(call["id"].to_string(), (id.clone(), call["function"]["name"].clone()));
            call["id"] = id;
        }
        if message.role == "tool" {
            let own_id = message.extra.get("tool_call_id").unwrap_or_default().to_string();
            let (id, name) = renamed.get(&own_id).cloned().unwrap_or_else(|| (fresh_id(""), "".into()));
            message.extra.insert("tool_call_id".to_owned(), id);
            message.extra.entry("name").or_insert(name);
        }
    }
}

/// Templates that walk through a call's arguments cannot take the text of a call that was cut off.
fn wrap_broken_arguments(chat: &mut Chat) {
    for function in chat.messages.iter_mut().flat_map(functions).filter(|it| !it["arguments"].is_object()) {
        function["arguments"] = json!({"arguments": function["arguments"]});
    }
}

/// DeepSeek's templates join a call's arguments to a string.
pub(super) fn arguments_as_text(chat: &mut Chat) {
    for function in chat.messages.iter_mut().flat_map(functions).filter(|it| !it["arguments"].is_string()) {
        function["arguments"] = function["arguments"].to_string().into();
    }
}

/// Llama 3's templates take one call a turn. Each call becomes a turn, which its result follows.
fn one_call_a_turn(chat: &mut Chat) {
    let mut rest = std::mem::take(&mut chat.messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = Vec::from_iter(calls(&mut message).map(|call| call.clone()));
        if calls.len() < 2 {
            chat.messages.push(message);
            continue;
        }
        let results = Vec::from_iter(std::iter::from_fn(|| rest.next_if(|next| next.role == "tool")));
        let id = |id: Option<&Value>| id.unwrap_or_default().to_string();
        let places =
            HashMap::<_, _>::from_iter(calls.iter().enumerate().map(|(place, call)| (id(call.get("id")), place)));
        let mut turns = Vec::new();
        let mut first = Some(message);
        for call in calls {
            let mut turn = first.take().unwrap_or_else(|| Message::new("assistant", ""));
            turn.extra.insert("tool_calls".to_owned(), json!([call]));
            turns.push(vec![turn]);
        }
        // Where ids do not tell the calls apart, the results are in their order.
        let has_ids = places.len() == turns.len();
        for (position, result) in results.into_iter().enumerate() {
            let by_id = places.get(&id(result.extra.get("tool_call_id"))).filter(|_| has_ids);
            let place = by_id.copied().unwrap_or(position.min(turns.len() - 1));
            turns[place].push(result);
        }
        chat.messages.extend(turns.into_iter().flatten());
    }
}

/// Most templates look for a system message only at the start. Those that stand there are joined, and a later one keeps
/// its place in the chat as the user's.
fn one_system_message(chat: &mut Chat) {
    let num_leading = chat.messages.iter().take_while(|message| is_system(message)).count();
    if num_leading > 1 {
        let others = Vec::from_iter(chat.messages.drain(1..num_leading));
        others.iter().for_each(|other| append(&mut chat.messages[0].content, &other.content));
    }
    for later in chat.messages.iter_mut().skip(1).filter(|message| is_system(message)) {
        later.role = "user".to_owned();
    }
}

/// Mistral's and Gemma's templates need the user and the assistant to take turns, the user first.
fn alternate_roles(chat: &mut Chat) {
    for message in std::mem::take(&mut chat.messages) {
        match chat.messages.last_mut() {
            Some(last) if last.role == message.role && last.role != "tool" && !has_calls(last) => {
                append(&mut last.content, &message.content);
                last.extra.extend(message.extra);
            }
            last if message.role == "assistant" && last.as_deref().is_none_or(is_system) => {
                chat.messages.extend([Message::new("user", ""), message]);
            }
            _ => chat.messages.push(message),
        }
    }
}

/// Gemma's templates have no system role, and Mistral Nemo's drops it unless the user speaks last.
fn system_as_user(chat: &mut Chat) {
    if let [first, rest @ ..] = &mut chat.messages[..]
        && is_system(first)
    {
        first.role = "user".to_owned();
        if let Some(next) = rest.first().filter(|next| next.role == "user") {
            append(&mut first.content, &next.content);
            chat.messages.remove(1);
        }
    }
}

/// A template that drops some calls or results gets all calls as the assistant's text, and their results as the user's.
fn calls_as_text(chat: &mut Chat) {
    for message in &mut chat.messages {
        let written = Vec::from_iter(functions(message).map(|function| function.to_string()));
        append(&mut message.content, &written.join("\n"));
        message.extra.retain(|key, _| key != "tool_calls" && key != "content");
        if message.role == "tool" {
            message.role = "user".to_owned();
        }
    }
}
