//! Jinja's `~`, `%` and `+`, which turn values into text as Python does.
//!
//! MiniJinja's own write `1e-05` as `0.00001` and know no `%` on strings, and it has no hook for an operator.
//! So a template's source is rewritten to send their operands through filters.

use minijinja::machinery::parse;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

/// The filter that `%` becomes.
pub(super) const PERCENT_FILTER: &str = "python_percent";
/// The filter that `+` becomes, in a template that has one of [`MARKUP_FILTERS`].
pub(super) const PLUS_FILTER: &str = "python_plus";
/// These give strings whose `+` is not that of other strings.
const MARKUP_FILTERS: [&str; 3] = ["safe", "escape", "e"];

/// Puts `text` in the place of `removed` bytes of the source.
struct Edit {
    offset: usize,
    removed: usize,
    text: String,
}

/// `a ~ b` becomes `(a)|string ~ (b)|string`, and `a % b` becomes `(a)|python_percent(b)`. Lines keep their numbers.
pub(super) fn rewrite(source: &str, name: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    // As JSON, the syntax tree can be searched without a case for each kind of node.
    let tree = serde_json::to_value(parse(source, name, syntax)?)
        .map_err(|error| Error::new(ErrorKind::SyntaxError, error.to_string()))?;
    let mut expressions = Vec::new();
    collect_expressions(&tree, &mut expressions);
    let is_markup =
        |node: &&Value| node["expr"] == "Filter" && MARKUP_FILTERS.iter().any(|name| node["inner"][0]["name"] == *name);
    let has_markup = expressions.iter().any(is_markup);
    let mut edits = Vec::from_iter(expressions.iter().filter_map(|node| edits_of(node, source, has_markup)).flatten());
    // The sort is stable, so an inner expression is closed before the one around it.
    edits.sort_by_key(|edit| edit.offset);

    let mut rewritten = String::new();
    let mut copied = 0;
    for Edit { offset, removed, text } in edits {
        rewritten += source.get(copied..offset).unwrap_or_default();
        rewritten += &text;
        copied = offset + removed;
    }
    Ok(rewritten + source.get(copied..).unwrap_or_default())
}

/// Each expression comes after those within it.
fn collect_expressions<'a>(node: &'a Value, expressions: &mut Vec<&'a Value>) {
    match node {
        Value::Array(items) => items.iter().for_each(|item| collect_expressions(item, expressions)),
        Value::Object(fields) => {
            fields.values().for_each(|field| collect_expressions(field, expressions));
            expressions.extend(node["expr"].is_string().then_some(node));
        }
        _ => {}
    }
}

/// An expression's node is `{"expr": kind, "inner": [fields, span]}`.
fn edits_of(node: &Value, source: &str, has_markup: bool) -> Option<[Edit; 3]> {
    let offset = |node: &Value, key: &str| node["inner"][1][key].as_u64().map(|offset| offset as usize);
    let operation = &node["inner"][0];
    let left = &operation["left"];
    let (symbol, opening, middle, closing) = match operation["op"].as_str().filter(|_| node["expr"] == "BinOp")? {
        // What another `~` gives is text already. Leaving it keeps a long chain from nesting.
        "Concat" if left["inner"][0]["op"] == "Concat" => ('~', "", "~ (".to_owned(), ")|string"),
        "Concat" => ('~', "(", ")|string ~ (".to_owned(), ")|string"),
        "Add" if has_markup && left["inner"][0]["op"] == "Add" => ('+', "", format!("|{PLUS_FILTER}("), ")"),
        "Add" if has_markup => ('+', "(", format!(")|{PLUS_FILTER}("), ")"),
        "Rem" => ('%', "(", format!(")|{PERCENT_FILTER}("), ")"),
        _ => return None,
    };
    // Only spaces and closing parentheses lie between the left operand and its operator.
    let left_end = offset(left, "end_offset")?;
    let operator = left_end + source.get(left_end..)?.find(symbol)?;
    Some([
        Edit { offset: offset(node, "start_offset")?, removed: 0, text: opening.to_owned() },
        Edit { offset: operator, removed: 1, text: middle },
        Edit { offset: offset(node, "end_offset")?, removed: 0, text: closing.to_owned() },
    ])
}
