//! Rewrites a JSON schema, as Pydantic and zod write them, into one that llguidance can enforce.
//!
//! Rules are added in `allOf` and nothing is moved, so every `$ref` keeps its target.

use serde_json::{Map, Value, json};
use tailrace_core::Error;

use super::compiler::unusable;
use super::pattern;
use crate::syntax::{pointer, resolve};

/// The work for a token grows with the square of an object's optional properties: about 40 ms at the limit.
const MAX_OPTIONAL_PROPERTIES: usize = 2_000;
/// llguidance's tables overflow at about 16,000.
const MAX_PROPERTIES: usize = 10_000;
/// Each costly pattern is rehearsed before the answer begins.
const MAX_COSTLY_PATTERNS: usize = 64;
/// A set of so few values is enforced by listing all its arrangements: 326 for five.
const MAX_ARRANGED_VALUES: usize = 5;

/// Keywords that llguidance enforces in part, or not at all.
#[rustfmt::skip]
const UNENFORCED: [&str; 14] = [
    "oneOf", "not", "if", "contains", "propertyNames", "minProperties", "maxProperties", "dependencies",
    "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
];
/// llguidance takes these for rules, and cannot put a rule beside a reference that leads back to itself.
const UNKNOWN_ANNOTATIONS: [&str; 3] = ["discriminator", "deprecated", "example"];
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Keywords whose value is a schema or a list of them.
#[rustfmt::skip]
const APPLICATORS: [&str; 15] = [
    "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains",
    "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties",
];
/// Keywords whose value is an object of schemas.
const SCHEMA_MAPS: [&str; 6] =
    ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"];

type Keywords = Map<String, Value>;

/// Calls `visit` on each schema within `schema`, the innermost first.
pub(super) fn for_each_subschema(schema: &mut Value, visit: &mut dyn FnMut(&mut Value)) {
    let Value::Object(keywords) = schema else { return };
    for (keyword, value) in keywords {
        match value {
            Value::Object(named) if SCHEMA_MAPS.contains(&keyword.as_str()) => {
                named.values_mut().for_each(|inner| for_each_subschema(inner, visit));
            }
            _ if !APPLICATORS.contains(&keyword.as_str()) => {}
            Value::Array(listed) => listed.iter_mut().for_each(|inner| for_each_subschema(inner, visit)),
            inner => for_each_subschema(inner, visit),
        }
    }
    visit(schema);
}

/// Makes `rule` hold beside the other keywords.
pub(super) fn add_rule(keywords: &mut Keywords, rule: Value) {
    if let Value::Array(rules) = keywords.entry("allOf").or_insert(json!([])) {
        rules.push(rule);
    }
}

pub(super) fn check_total_properties(count: usize) -> Result<(), Error> {
    match count > MAX_PROPERTIES {
        true => Err(unusable(format!("it has {count} properties in all, and the limit is {MAX_PROPERTIES}"))),
        false => Ok(()),
    }
}

pub(super) struct Enforceable {
    pub schema: Value,
    /// This schema allows answers that the original does not.
    pub is_partial: bool,
    pub costly_patterns: Vec<String>,
    pub num_properties: usize,
}

impl Enforceable {
    pub fn of(original: &Value) -> Result<Self, Error> {
        if !original.is_object() {
            return Err(unusable("a JSON schema must be an object"));
        }
        let mut rewriter = Rewriter { original, found: Findings::default() };
        let mut schema = original.clone();
        for_each_subschema(&mut schema, &mut |inner| rewriter.rewrite(inner));
        let Findings { is_partial, mut costly_patterns, num_properties, most_optional, tagged } = rewriter.found;
        for (pointer, tag) in tagged {
            schema.pointer_mut(&pointer).into_iter().for_each(|variant| require(variant, &tag));
        }

        check_total_properties(num_properties)?;
        if most_optional > MAX_OPTIONAL_PROPERTIES {
            return Err(unusable(format!(
                "an object has {most_optional} optional properties, and the limit is {MAX_OPTIONAL_PROPERTIES}"
            )));
        }
        costly_patterns.sort();
        costly_patterns.dedup();
        if costly_patterns.len() > MAX_COSTLY_PATTERNS {
            return Err(unusable(format!("it has over {MAX_COSTLY_PATTERNS} patterns with long counted repetitions")));
        }

        let keywords = schema.as_object_mut().ok_or_else(|| unusable("it allows no answer"))?;
        // With free white space, a small model may write nothing else.
        let one_line = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        if let Value::Object(options) = keywords.entry("x-guidance").or_insert(one_line) {
            // llguidance then passes over the keywords that it cannot enforce, and takes `oneOf` as `anyOf`.
            options.insert("lenient".to_owned(), true.into());
        }
        Ok(Self { schema, is_partial, costly_patterns, num_properties })
    }
}

#[derive(Default)]
struct Findings {
    is_partial: bool,
    costly_patterns: Vec<String>,
    num_properties: usize,
    most_optional: usize,
    /// Where each variant of a tagged union is defined, and its tag.
    tagged: Vec<(String, String)>,
}

struct Rewriter<'a> {
    original: &'a Value,
    found: Findings,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, schema: &mut Value) {
        // This is how zod writes `never`.
        if schema["not"] == json!({}) || schema["not"] == true {
            *schema = false.into();
        }
        let Value::Object(keywords) = schema else { return };
        self.found.is_partial |= UNENFORCED.iter().any(|&keyword| keywords.contains_key(keyword));
        self.count_properties(keywords);
        self.rewrite_pattern(keywords);
        self.rewrite_format(keywords);
        self.rewrite_property_names(keywords);
        self.rewrite_unique_items(keywords);
        self.require_tags(keywords);
        keywords.retain(|keyword, _| !UNKNOWN_ANNOTATIONS.contains(&keyword.as_str()));
    }

    fn count_properties(&mut self, keywords: &Keywords) {
        let num_named = keywords.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        let num_required = keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len);
        self.found.num_properties += num_named.max(num_required);
        self.found.most_optional = self.found.most_optional.max(num_named.saturating_sub(num_required));
    }

    fn rewrite_pattern(&mut self, keywords: &mut Keywords) {
        let Some(original) = keywords.get("pattern").and_then(Value::as_str) else { return };
        let Some(patterns) = pattern::approximate(original) else {
            self.found.costly_patterns.extend(pattern::may_be_costly(original).then(|| original.to_owned()));
            return;
        };
        self.found.is_partial = true;
        keywords.shift_remove("pattern");
        for pattern in patterns {
            self.found.costly_patterns.extend(pattern::may_be_costly(&pattern).then(|| pattern.clone()));
            add_rule(keywords, json!({"pattern": pattern}));
        }
    }

    fn rewrite_format(&mut self, keywords: &mut Keywords) {
        let Some(format) = keywords.get("format").and_then(Value::as_str) else { return };
        match rule_of_format(format) {
            Some(rule) => add_rule(keywords, rule),
            // Most, such as `path` and `binary`, say nothing about the text. The rest are checked afterwards.
            None => {
                self.found.is_partial |=
                    keywords.get("type") == Some(&json!("string")) && !ENFORCED_FORMATS.contains(&format)
            }
        }
    }

    /// A list of names or a pattern for them becomes `properties` or `patternProperties`, and no others.
    fn rewrite_property_names(&mut self, keywords: &mut Keywords) {
        let Some(names) = keywords.get("propertyNames").map(|names| resolve(names, self.original)) else { return };
        let listed = names["enum"].as_array().map(Vec::as_slice).or(names.get("const").map(std::slice::from_ref));
        let rule = if let Some(listed) = listed {
            let allowed =
                Map::from_iter(listed.iter().filter_map(|name| Some((name.as_str()?.to_owned(), true.into()))));
            json!({"properties": allowed, "additionalProperties": false})
        } else if let Some(pattern) = pattern_of_names(names)
            // llguidance cannot join two sets of patterns that overlap.
            && !keywords.contains_key("patternProperties")
            && pattern::approximate(&pattern).is_none()
        {
            json!({"patternProperties": {pattern: true}, "additionalProperties": false})
        } else {
            return;
        };
        self.count_properties(rule.as_object().unwrap_or(keywords));
        add_rule(keywords, rule);
    }

    fn rewrite_unique_items(&mut self, keywords: &mut Keywords) {
        if keywords.get("uniqueItems") != Some(&Value::Bool(true)) {
            return;
        }
        self.found.is_partial = true;
        let items = keywords.get("items").filter(|_| !keywords.contains_key("prefixItems"));
        let Some(values) = items.and_then(|items| resolve(items, self.original)["enum"].as_array()) else { return };
        let is_few = values.len() <= MAX_ARRANGED_VALUES && values.iter().all(|it| it.is_string() || it.is_number());
        let rule = if is_few { json!({"enum": arrangements(values)}) } else { json!({"maxItems": values.len()}) };
        // The rule speaks of arrays alone.
        if keywords.get("type") == Some(&json!("array")) {
            add_rule(keywords, rule);
        }
    }

    /// A tag with a default is optional, and an answer without it would fit several variants. So it is always written.
    fn require_tags(&mut self, keywords: &mut Keywords) {
        let tag = keywords.get("discriminator").and_then(|discriminator| discriminator["propertyName"].as_str());
        let Some(tag) = tag.map(str::to_owned) else { return };
        let unions = keywords.iter_mut().filter(|(keyword, _)| ["oneOf", "anyOf"].contains(&keyword.as_str()));
        for variant in unions.filter_map(|(_, variants)| variants.as_array_mut()).flatten() {
            match pointer(variant) {
                // llguidance cannot add a rule beside a reference that leads back to itself.
                Some(pointer) => self.found.tagged.push((pointer.into_owned(), tag.clone())),
                None => require(variant, &tag),
            }
        }
    }
}

/// The pattern that a schema of property names has, or that its format or its lengths amount to.
fn pattern_of_names(names: &Value) -> Option<String> {
    let hex = |count: usize| format!("[0-9a-fA-F]{{{count}}}");
    let uuid = |version: &str, variant: &str| {
        format!("^{}-{}-{version}{}-{variant}{}-{}$", hex(8), hex(4), hex(3), hex(3), hex(12))
    };
    let [least, most] = ["minLength", "maxLength"].map(|keyword| names[keyword].as_u64());
    Some(match (names["pattern"].as_str(), names["format"].as_str()) {
        (Some(pattern), _) => pattern.to_owned(),
        (_, Some("uuid")) => uuid(&hex(1), &hex(1)),
        (_, Some(format @ ("uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8"))) => {
            uuid(&format["uuid".len()..], "[89abAB]")
        }
        (_, Some("date")) => "^[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])$".to_owned(),
        _ if least.or(most).is_some() => {
            format!(r"^[\s\S]{{{},{}}}$", least.unwrap_or(0), most.map_or(String::new(), |most| most.to_string()))
        }
        _ => return None,
    })
}

fn require(schema: &mut Value, property: &str) {
    if schema["properties"].get(property).is_some()
        && let Value::Object(keywords) = schema
        && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
        && !required.iter().any(|name| name == property)
    {
        required.push(property.into());
    }
}

/// Formats of Pydantic and zod that llguidance does not know, and that do say what the text looks like.
fn rule_of_format(format: &str) -> Option<Value> {
    let base64 = |symbols: &str| {
        let digit = format!("[A-Za-z0-9{symbols}]");
        json!({"pattern": format!("^(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?$")})
    };
    Some(match format {
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            let version = &format["uuid".len()..];
            json!({"format": "uuid", "pattern": format!("^.{{14}}{version}.{{4}}[89abAB]")})
        }
        "base64" => base64("+/"),
        "ipvanyaddress" => json!({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}),
        "url" | "iri" => json!({"format": "uri"}),
        "idn-email" => json!({"format": "email"}),
        "idn-hostname" => json!({"format": "hostname"}),
        "fraction" => json!({"pattern": "^-?[0-9]+(?:/[1-9][0-9]*)?$"}),
        _ => return None,
    })
}

/// Every list of `values` that has none twice.
fn arrangements(values: &[Value]) -> Vec<Vec<&Value>> {
    let mut all = vec![Vec::new()];
    let mut next = 0;
    while let Some(list) = all.get(next).cloned() {
        let unused = values.iter().filter(|value| !list.contains(value));
        all.extend(unused.map(|value| [&list[..], &[value]].concat()));
        next += 1;
    }
    all
}
