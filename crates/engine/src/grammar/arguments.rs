//! The grammar of one tool's arguments, from their schema.
//!
//! llguidance enforces a schema on JSON. For tags and for the notations that are not JSON, this module enforces types,
//! properties, choices, and the lengths and patterns of strings. The rest is checked on the finished call.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use tailrace_core::Error;

use super::compiler::{check_size, unusable};
use super::lark::{self, ANY_TEXT, Filling, Lark, Space, any_of, literal};
use super::references::self_contained;
use crate::syntax::{Body, Hole, Marker, Notation, Tags, is_keyword, resolve};

/// The key of an argument that the schema does not name.
const ANY_KEY: &str = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/";
const ALL_TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const PYTHON_STRING: &str = r#"/"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/"#;
/// The most alternatives of one value that are told apart. A value with more is left to the final check.
const MAX_ALTERNATIVES: usize = 256;
/// A list's count of items is enforced up to this, and otherwise left to the final check.
const MAX_COUNTED_ITEMS: u64 = 256;

/// `schema` has been made enforceable. Returns the name of the rule.
pub(super) fn rule(lark: &mut Lark<'_>, body: &Body, schema: &Value) -> Result<String, Error> {
    let mut builder = Builder { lark, root: schema, rules: HashMap::new() };
    let object = resolve(schema, schema);
    let rule = match body {
        Body::Object(_) | Body::Json => format!("%json {schema}"),
        Body::Tags(tags) => builder.members(object, "", false, &|builder, key, it| builder.tagged(tags, key, it))?,
        Body::Literal(notation @ Notation::Python) => {
            format!(r#""(" {} ")""#, builder.literal_members(notation, object, "=")?)
        }
        Body::Literal(notation) => builder.object(notation, object)?,
    };
    Ok(builder.lark.rule(&rule))
}

/// Gives the grammar of one member, from its key, if the schema names it, and the schema of its value.
type Member<'m, B> = &'m dyn Fn(&mut B, Option<&str>, &Value) -> Result<String, Error>;

struct Builder<'a, 'text> {
    lark: &'a mut Lark<'text>,
    root: &'a Value,
    /// The rule of each schema that has one, by its address. References may lead back to it.
    rules: HashMap<*const Value, String>,
}

impl Builder<'_, '_> {
    /// The members of an object, in the schema's order or `in_alphabetical_order`, with `separator` between them.
    fn members(
        &mut self,
        schema: &Value,
        separator: &str,
        in_alphabetical_order: bool,
        member: Member<'_, Self>,
    ) -> Result<String, Error> {
        let mut properties = Vec::from_iter(schema["properties"].as_object().into_iter().flatten());
        properties.retain(|(_, schema)| **schema != false);
        if properties.is_empty() && schema["additionalProperties"] != false {
            let any = member(self, None, &schema["additionalProperties"])?;
            return Ok(format!("({any} ({separator} {any})*)?"));
        }
        if in_alphabetical_order {
            properties.sort_by_key(|(key, _)| key.to_lowercase());
        }
        // From the last property back: the rule for the rest as the first members, and as later ones.
        let (mut as_first, mut as_later) = (literal(""), literal(""));
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let required = HashSet::<_>::from_iter(required);
        for (key, inner) in properties.into_iter().rev() {
            let this = format!("{} {as_later}", member(self, Some(key), inner)?);
            let or_not = |rest: &str| if required.contains(key.as_str()) { String::new() } else { format!("| {rest}") };
            let later = self.lark.rule(&format!("{separator} {this} {}", or_not(&as_later)));
            (as_first, as_later) = (self.lark.rule(&format!("{this} {}", or_not(&as_first))), later);
            check_size(self.lark.source())?;
        }
        Ok(as_first)
    }

    /// One argument between tags.
    fn tagged(&mut self, tags: &Tags, key: Option<&str>, schema: &Value) -> Result<String, Error> {
        if let Some(key) = key.filter(|key| !tags.key.can_hold(Hole::Key, key)) {
            return Err(unwritable(key));
        }
        let key = key.map_or(ANY_KEY.to_owned(), literal);
        let [string_label, other_label] = match tags.labels.split_first() {
            Some((string, others)) => [literal(string), any_of(others.iter().map(|label| literal(label)))],
            None => Default::default(),
        };
        let (padding, is_labelled) = (literal(&tags.padding), !tags.labels.is_empty());
        let alternatives = alternatives(schema, self.root);
        let (strings, others): (Vec<_>, Vec<_>) = alternatives.iter().partition(|it| it.kind == "string");
        let texts = Vec::from_iter(strings.iter().map(|string| string.bare_text()));
        let is_free = texts.iter().any(|text| text == ANY_TEXT);

        let mut forms = Vec::new();
        if !texts.is_empty() {
            let head = self.lark.parts(tags.key.parts(), Filling { key: &key, label: &string_label, name: "" });
            let text = if is_free { ANY_TEXT.to_owned() } else { any_of(texts) };
            forms.push(format!("{head} {}", self.tagged_string(tags, &text)));
        }
        // Free text covers every other value too, unless a label must tell them apart.
        if !others.is_empty() && (!is_free || is_labelled) {
            let head = self.lark.parts(tags.key.parts(), Filling { key: &key, label: &other_label, name: "" });
            let mut values = Vec::new();
            for other in others {
                values.push(self.json(&other.schema())?);
                // Templates that print a value as Python does have taught their models these.
                values.extend(other.constants(true).into_iter().map(literal));
            }
            let closing = self.lark.marker(&tags.closing.clone().after(&tags.padding));
            forms.push(format!("{head} {padding} {} {closing}", any_of(values)));
        }
        Ok(self.lark.rule(&forms.join(" | ")))
    }

    /// A string that fits the terminal `text`, from the end of its key through its closing.
    fn tagged_string(&mut self, tags: &Tags, text: &str) -> String {
        let padding = literal(&tags.padding);
        let (bare, gap) = match text {
            ANY_TEXT => (text.to_owned(), ""),
            _ => (format!("{padding} {text}"), padding.as_str()),
        };
        let Some([opening, closing]) = &tags.verbatim else { return self.lark.text_until(&bare, gap, &tags.closing) };
        // After this opening the parser reads past the usual closing, so the grammar must too.
        let opening = format!("{padding}? {}", lark::spelling(opening.parts(), Filling::default(), Space::Any));
        let bare = self.lark.text_until(&format!("({bare}) & ~({opening} {ANY_TEXT})"), gap, &tags.closing);
        let verbatim = self.lark.text_until(&format!("{opening} {text}"), "", closing);
        any_of([bare, verbatim])
    }

    /// A value in JSON that fits `schema`, which is a part of the root.
    fn json(&mut self, schema: &Value) -> Result<String, Error> {
        let mut schema = self_contained(schema, self.root);
        schema["x-guidance"] = self.root["x-guidance"].clone();
        let rule = self.lark.rule(&format!("%json {schema}"));
        check_size(self.lark.source()).map(|()| rule)
    }

    /// A value in `notation`.
    fn literal(&mut self, notation: &Notation, schema: &Value) -> Result<String, Error> {
        let schema = resolve(schema, self.root);
        if let Some(rule) = self.rules.get(&std::ptr::from_ref(schema)) {
            return Ok(rule.clone());
        }
        let rule = self.lark.declare();
        self.rules.insert(schema, rule.clone());
        let mut forms = Vec::new();
        for alternative in alternatives(schema, self.root) {
            forms.push(self.literal_of_one_type(notation, &alternative)?);
        }
        self.lark.define(&rule, &forms.join(" | "));
        check_size(self.lark.source())?;
        Ok(rule)
    }

    fn literal_of_one_type(&mut self, notation: &Notation, value: &Alternative<'_>) -> Result<String, Error> {
        let is_python = matches!(notation, Notation::Python);
        Ok(match (value.kind, notation) {
            ("string", Notation::Gemma { quote }) => self.quoted(&value.bare_text(), quote),
            ("string", Notation::Python) if value.is_plain_string() => PYTHON_STRING.to_owned(),
            ("boolean" | "null", _) => {
                let spellings = [value.constants(is_python), value.constants(false)].concat();
                any_of(spellings.into_iter().map(literal))
            }
            ("array", _) => {
                // The items of a tuple are left to the final check.
                let is_tuple = value.keywords.get("prefixItems").is_some();
                let item = self.literal(notation, if is_tuple { &Value::Null } else { &value.keywords["items"] })?;
                let count = |keyword| value.keywords[keyword].as_u64().filter(|&count| count <= MAX_COUNTED_ITEMS);
                let (least, most) = (count("minItems").unwrap_or(0), count("maxItems"));
                let most_later = most.map_or(String::new(), |most| most.max(least).saturating_sub(1).to_string());
                let later = format!("(/, ?/ {item}){{{},{most_later}}}", least.saturating_sub(1));
                let items = if most_later == "0" { item } else { format!("{item} {later}") };
                format!(r#""[" ({items}){} "]""#, if least == 0 { "?" } else { "" })
            }
            ("object", _) => self.object(notation, value.keywords)?,
            // Python reads JSON's numbers and strings.
            _ => self.json(&value.schema())?,
        })
    }

    fn quoted(&mut self, text: &str, quote: &Marker) -> String {
        format!("{} {}", self.lark.marker(quote), self.lark.text_until(text, "", quote))
    }

    fn object(&mut self, notation: &Notation, schema: &Value) -> Result<String, Error> {
        Ok(format!(r#""{{" {} "}}""#, self.literal_members(notation, schema, ":")?))
    }

    /// The members of an object or a call, with `assign` after each key.
    fn literal_members(&mut self, notation: &Notation, schema: &Value, assign: &str) -> Result<String, Error> {
        let is_gemma = matches!(notation, Notation::Gemma { .. });
        self.members(schema, "/, ?/", is_gemma, &|builder, key, inner| {
            let is_bare = is_gemma || assign == "=";
            let is_word = |key: &str| !key.is_empty() && key.chars().all(is_keyword);
            let key = match key {
                None if is_bare => ANY_KEY.to_owned(),
                None => PYTHON_STRING.to_owned(),
                Some(key) if is_bare && is_word(key) => literal(key),
                Some(key) if let Notation::Gemma { quote } = notation => builder.quoted(&literal(key), quote),
                Some(key) if is_bare => return Err(unwritable(key)),
                Some(key) if is_word(key) => any_of([literal(key), format!("'{key}'")].map(|it| literal(&it))),
                Some(key) => literal(&literal(key)),
            };
            Ok(format!("{key} /{assign} ?/ {}", builder.literal(notation, inner)?))
        })
    }
}

fn unwritable(key: &str) -> Error {
    unusable(format!("this model cannot write the argument name `{key}`; use letters, digits and `_`"))
}

/// One type that a value may have, with the keywords of its schema.
struct Alternative<'a> {
    kind: &'a str,
    keywords: &'a Value,
}

/// Splits a schema by its unions and by its types.
fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Vec<Alternative<'a>> {
    let any = || ALL_TYPES.map(|kind| Alternative { kind, keywords: &Value::Null }).into();
    let (mut found, mut unvisited) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_ALTERNATIVES {
        let Some(schema) = unvisited.pop() else { return if found.is_empty() { any() } else { found } };
        let keywords = resolve(schema, root);
        let listed = |keyword: &str| keywords[keyword].as_array().map_or(&[][..], Vec::as_slice);
        let mut kinds = Vec::from_iter(listed("type").iter().chain([&keywords["type"]]).filter_map(Value::as_str));
        let variants = [listed("anyOf"), listed("oneOf"), &listed("allOf")[..listed("allOf").len().min(1)]];
        if let Some(variants) = variants.into_iter().find(|variants| !variants.is_empty() && kinds.is_empty()) {
            unvisited.extend(variants.iter().rev().filter(|variant| **variant != false));
            continue;
        }
        if kinds.is_empty() {
            kinds = ALL_TYPES.into();
        }
        let alternatives = kinds.into_iter().take(ALL_TYPES.len() + 1).map(|kind| Alternative { kind, keywords });
        found.extend(alternatives.filter(|it| it.choices().is_none_or(|choices| !choices.is_empty())));
    }
    any()
}

impl Alternative<'_> {
    /// The values of this type that the schema lists, if it has a list.
    fn choices(&self) -> Option<Vec<&Value>> {
        let constant = self.keywords.get("const").map(std::slice::from_ref);
        let listed = constant.or(self.keywords["enum"].as_array().map(Vec::as_slice))?;
        let is_of_type = |value: &&Value| match value {
            Value::String(_) => self.kind == "string",
            Value::Number(_) => self.kind == "number" || self.kind == "integer",
            Value::Bool(_) => self.kind == "boolean",
            Value::Null => self.kind == "null",
            Value::Array(_) => self.kind == "array",
            Value::Object(_) => self.kind == "object",
        };
        Some(listed.iter().filter(is_of_type).collect())
    }

    /// The schema of this type alone.
    fn schema(&self) -> Value {
        let mut schema = if self.keywords.is_object() { self.keywords.clone() } else { json!({}) };
        schema["type"] = self.kind.into();
        schema
    }

    /// The spellings of the booleans or the null that this may be.
    fn constants(&self, is_python: bool) -> Vec<&'static str> {
        let all = [(json!(true), "true", "True"), (json!(false), "false", "False"), (Value::Null, "null", "None")];
        let choices = self.choices();
        let is_allowed = |value: &Value| {
            let kind = if value.is_null() { "null" } else { "boolean" };
            kind == self.kind && choices.as_ref().is_none_or(|choices| choices.contains(&value))
        };
        let allowed = all.into_iter().filter(|(value, ..)| is_allowed(value));
        allowed.map(|(_, json, python)| if is_python { python } else { json }).collect()
    }

    fn is_plain_string(&self) -> bool {
        self.bare_text() == ANY_TEXT && self.keywords.get("format").is_none()
    }

    /// A terminal's body, for this string without quotes or escapes.
    fn bare_text(&self) -> String {
        if let Some(choices) = self.choices() {
            return any_of(choices.iter().filter_map(|choice| choice.as_str()).map(literal));
        }
        let rules = [self.keywords].into_iter().chain(self.keywords["allOf"].as_array().into_iter().flatten());
        let mut terms = Vec::from_iter(rules.filter_map(|rule| rule["pattern"].as_str()).filter_map(whole_match));
        let [least, most] = ["minLength", "maxLength"].map(|keyword| self.keywords[keyword].as_u64());
        if least.or(most).is_some() {
            let most = most.map_or(String::new(), |most| most.to_string());
            terms.push(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0)));
        }
        if terms.is_empty() { ANY_TEXT.to_owned() } else { format!("({})", terms.join(" & ")) }
    }
}

/// A terminal's body, for the texts in which `pattern` finds a match. `None` if it has anchors but at its two ends.
fn whole_match(pattern: &str) -> Option<String> {
    let (start, rest) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
    let anchored = rest.strip_suffix('$').filter(|inner| !inner.ends_with('\\'));
    let (inner, end) = anchored.map_or((rest, ANY_TEXT), |inner| (inner, ""));
    // An anchor binds only the nearest of a pattern's alternatives.
    let mut depth = 0;
    let has_alternatives = inner.chars().any(|character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == '|' && depth <= 0
    });
    let has_anchors = inner.replace("[^", "").contains(['^', '$']) || inner.contains(r"\b");
    (!has_alternatives && !has_anchors).then(|| format!("({start} {} {end})", lark::regex(inner, "dw")))
}
