//! The types of each tool's arguments. Between tags a string has no quotes, so only its schema says whether `5` is one.

use std::borrow::Cow;
use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use tailrace_core::ChatOptions;

/// The most schemas that are looked at for one value. References may loop or fan out.
const MAX_VISITS: usize = 64;

/// A set of JSON's types. It is empty if the schema does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Types(u8);

impl Types {
    const NAMES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
    pub const STRING: Self = Self(1);
    pub const NOT_STRING: Self = Self(!1);

    fn named(name: &str) -> Self {
        let name = if name == "integer" { "number" } else { name };
        Self(Self::NAMES.iter().position(|&it| it == name).map_or(0, |bit| 1 << bit))
    }

    /// The type of the value that this JSON text has.
    pub fn of_json(text: &str) -> Self {
        Self::named(match text.chars().next() {
            Some('"') => "string",
            Some('t' | 'f') => "boolean",
            Some('n') => "null",
            Some('[') => "array",
            Some('{') => "object",
            _ => "number",
        })
    }

    /// The types that `schema` names, in itself or in the schemas that it joins. Its references lead into `root`.
    fn of_schema(schema: &Value, root: &Value) -> Self {
        let mut types = Self::default();
        let mut unvisited = vec![schema];
        for _ in 0..MAX_VISITS {
            let Some(schema) = unvisited.pop() else { break };
            let listed = |keyword: &str| schema[keyword].as_array().into_iter().flatten().take(MAX_VISITS);
            let names = listed("type").chain([&schema["type"]]).filter_map(Value::as_str).map(Self::named);
            let values = listed("enum").chain(schema.get("const")).map(Self::of_value);
            types.0 = names.chain(values).fold(types.0, |all, one| all | one.0);
            unvisited.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed).chain(target(schema, root)));
        }
        types
    }

    fn of_value(value: &Value) -> Self {
        Self::named(match value {
            Value::String(_) => "string",
            Value::Number(_) => "number",
            Value::Bool(_) => "boolean",
            Value::Null => "null",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        })
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// The JSON pointer in the `$ref` of `schema`. A reference is a URL's fragment, and is escaped as one.
pub(crate) fn pointer(schema: &Value) -> Option<Cow<'_, str>> {
    let fragment = schema["$ref"].as_str()?.strip_prefix('#')?;
    percent_decode_str(fragment).decode_utf8().ok()
}

/// The schema in `root` that the `$ref` of `schema` names.
pub(crate) fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(&pointer(schema)?)
}

/// The schema in `root` that `schema` only refers to, or `schema` itself.
pub(crate) fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    std::iter::successors(Some(schema), |schema| target(schema, root)).take(MAX_VISITS).last().unwrap_or(schema)
}

/// By the name of each tool of a request.
pub(crate) struct Signatures(HashMap<String, Signature>);

struct Signature {
    properties: HashMap<String, Types>,
    additional: Types,
}

impl Signatures {
    pub fn of(chat: &ChatOptions) -> Self {
        let signature = |root| {
            let schema = resolve(root, root);
            let properties = schema["properties"].as_object().into_iter().flatten();
            Signature {
                properties: properties.map(|(key, inner)| (key.clone(), Types::of_schema(inner, root))).collect(),
                additional: Types::of_schema(&schema["additionalProperties"], root),
            }
        };
        Self(chat.functions().map(|(name, schema)| (name.to_owned(), signature(schema))).collect())
    }

    pub fn has(&self, tool: &str) -> bool {
        self.0.contains_key(tool)
    }

    pub fn types(&self, tool: &str, key: &str) -> Types {
        self.0.get(tool).map_or_else(Types::default, |it| it.properties.get(key).copied().unwrap_or(it.additional))
    }
}
