//! Cuts one argument's schema out of its tool's, since llguidance compiles each on its own.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::schema::for_each_subschema;
use crate::syntax::target;

/// `part` of `root`, with a copy of each schema that its references lead to. Only those are copied, or a tool's grammar
/// would grow with the square of its arguments.
pub(super) fn self_contained(part: &Value, root: &Value) -> Value {
    let mut targets = Targets { root, found: Vec::new(), numbers: HashMap::new() };
    let mut schema = targets.copy(part);
    let mut definitions = Map::new();
    while let Some(&next) = targets.found.get(definitions.len()) {
        definitions.insert(definitions.len().to_string(), targets.copy(next));
    }
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    schema
}

struct Targets<'a> {
    root: &'a Value,
    /// The schemas that references have led to so far. Each becomes the definition that is named by its index.
    found: Vec<&'a Value>,
    /// The index of each, by its address.
    numbers: HashMap<*const Value, usize>,
}

impl Targets<'_> {
    /// Copies `schema` without its own definitions, and points its references at the numbered ones.
    fn copy(&mut self, schema: &Value) -> Value {
        let Value::Object(keywords) = schema else { return schema.clone() };
        let kept = keywords.iter().filter(|(keyword, _)| !["$defs", "definitions", "$id"].contains(&keyword.as_str()));
        let mut copy = Value::from_iter(kept.map(|(keyword, value)| (keyword, value.clone())));
        for_each_subschema(&mut copy, &mut |inner| {
            let Some(target) = target(inner, self.root) else { return };
            let number = *self.numbers.entry(target).or_insert_with(|| {
                self.found.push(target);
                self.found.len() - 1
            });
            inner["$ref"] = format!("#/$defs/{number}").into();
        });
        copy
    }
}

#[test]
fn only_what_a_part_reaches_is_copied() {
    use serde_json::json;

    let list_of = |reference: &str| json!({"type": "array", "items": {"$ref": reference}});
    let definitions = json!({
        "Tree<T>": {"anyOf": [list_of("#/$defs/Tree%3CT%3E"), {"$ref": "#/$defs/Leaf"}]},
        "Leaf": {"type": "null"},
        "Unused": {"type": "string"},
    });
    let root = json!({"$defs": definitions, "properties": {"a": list_of("#/$defs/Tree%3CT%3E")}});
    let mut expected = list_of("#/$defs/0");
    expected["$defs"] = json!({"0": {"anyOf": [list_of("#/$defs/0"), {"$ref": "#/$defs/1"}]}, "1": {"type": "null"}});
    assert_eq!(self_contained(&root["properties"]["a"], &root), expected);
}
