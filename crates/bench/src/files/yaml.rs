//! YAML as PyYAML reads it, whose every value knows its line, its key and whether anything has asked for it.
//!
//! The same reader from serde derives, `serde_ignored` and `serde_path_to_error` takes 285 lines and does less. It
//! matches keys in one letter case, has no key path for a mistake found after parsing, and cannot list a key that
//! only some experiments use. `serde_ignored` also lists a private key of each `Spanned` value as unused.

use std::cell::Cell;
use std::fmt::{self, Display};
use std::ops::Range;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use super::{is_alike, may_be_thousands, parse_flag};
use crate::Error;

const MAX_BYTES: usize = 4 << 20;
const NOT_A_MAP: &str = "must have keys and values, as in `key: value` with a plain space after the colon";

pub(crate) struct Document {
    file: String,
    text: String,
    root: Tree,
}

struct Tree {
    line: u64,
    /// Where its value is written in the text, in bytes.
    span: Range<usize>,
    shape: Shape,
    is_used: Cell<bool>,
}

enum Shape {
    Scalar(Value),
    List(Vec<Tree>),
    Map(Vec<(String, Tree)>),
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, referenced, defined } = Spanned::deserialize(deserializer)?;
        let [start, len] = [defined.span().byte_offset(), defined.span().byte_len()].map(|it| it.unwrap_or(0) as usize);
        Ok(Self { line: referenced.line(), span: start..start + len, shape: value, is_used: Cell::new(false) })
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyShape)
    }
}

struct AnyShape;

macro_rules! scalars {
    ($($visit:ident: $kind:ty),*) => {
        $(fn $visit<E>(self, value: $kind) -> Result<Shape, E> {
            Ok(Shape::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for AnyShape {
    type Value = Shape;

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Shape::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Shape::Map)
    }
}

impl Document {
    pub fn parse(file: &str, text: &str) -> Result<Self, Error> {
        if text.len() > MAX_BYTES {
            return Err(Error::Input(format!("{file} is over the limit of {} MiB", MAX_BYTES >> 20)));
        }
        let mut options = serde_saphyr::Options::default();
        options.duplicate_keys = DuplicateKeyPolicy::LastWins;
        let text = tailrace_checkpoint::indented_with_spaces(text);
        let root = serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
            let said = error.without_snippet().to_string();
            let problem = format!("this is not valid YAML: {}", said.lines().next().unwrap_or_default());
            Error::at(file, error.location().map_or(1, |place| place.line()), problem)
        })?;
        Ok(Self { file: file.to_owned(), text, root })
    }

    pub fn root(&self) -> Node<'_> {
        Node { document: self, path: String::new(), line: 1, tree: Some(&self.root) }
    }

    /// The keys that nothing has asked for, each once.
    pub fn unused(&self) -> Vec<String> {
        fn walk(tree: &Tree, path: &str, unused: &mut Vec<String>) {
            match &tree.shape {
                Shape::Scalar(_) => {}
                Shape::List(items) => items.iter().for_each(|item| walk(item, &format!("{path}[]"), unused)),
                Shape::Map(entries) => {
                    for (key, value) in entries {
                        match format!("{path}.{key}").trim_start_matches('.') {
                            inner if value.is_used.get() => walk(value, inner, unused),
                            inner if unused.iter().any(|listed| listed == inner) => {}
                            inner => unused.push(inner.to_owned()),
                        }
                    }
                }
            }
        }
        let mut unused = Vec::new();
        walk(&self.root, "", &mut unused);
        unused
    }
}

/// A place in a document. An empty value is the same as none.
pub(crate) struct Node<'a> {
    document: &'a Document,
    path: String,
    line: u64,
    tree: Option<&'a Tree>,
}

impl<'a> Node<'a> {
    fn child(&self, step: String, tree: Option<&'a Tree>) -> Self {
        tree.inspect(|tree| tree.is_used.set(true));
        let path = format!("{}{step}", self.path).trim_start_matches('.').to_owned();
        Self { document: self.document, path, line: tree.map_or(self.line, |tree| tree.line), tree }
    }

    fn shape(&self) -> Option<&'a Shape> {
        self.tree.map(|tree| &tree.shape).filter(|shape| !matches!(shape, Shape::Scalar(Value::Null)))
    }

    pub fn is_given(&self) -> bool {
        self.shape().is_some()
    }

    pub fn is_map(&self) -> bool {
        matches!(self.shape(), Some(Shape::Map(_)))
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::at(&self.document.file, self.line, format_args!("`{}` {problem}", self.path))
    }

    /// Of keys that are alike, the last counts.
    pub fn get(&self, key: &str) -> Self {
        let entries = if let Some(Shape::Map(entries)) = self.shape() { &entries[..] } else { &[] };
        let alike = entries.iter().filter(|(own, _)| is_alike(own, key)).inspect(|(_, it)| it.is_used.set(true));
        self.child(format!(".{key}"), Vec::from_iter(alike).pop().map(|(_, tree)| tree))
    }

    pub fn require(&self, key: &str) -> Result<Self, Error> {
        let node = self.get(key);
        if node.is_given() { Ok(node) } else { Err(node.error("is missing")) }
    }

    /// A key that may have keys of its own. A typo such as `budget:2` makes them one text, whose keys would go unseen.
    pub fn section(&self, key: &str) -> Result<Self, Error> {
        let node = self.get(key);
        if node.is_given() && !node.is_map() { Err(node.error(NOT_A_MAP)) } else { Ok(node) }
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, Error> {
        match self.shape() {
            None => Ok(Vec::new()),
            Some(Shape::Map(entries)) => {
                Ok(entries.iter().map(|(key, it)| (key.as_str(), self.child(format!(".{key}"), Some(it)))).collect())
            }
            Some(_) => Err(self.error(NOT_A_MAP)),
        }
    }

    /// A lone value is a list of one.
    pub fn items(&self) -> Vec<Self> {
        match self.shape() {
            Some(Shape::List(items)) => items
                .iter()
                .enumerate()
                .map(|(at, it)| self.child(format!("[{at}]"), Some(it)))
                .filter(Self::is_given)
                .collect(),
            Some(_) => vec![self.child(String::new(), self.tree)],
            None => Vec::new(),
        }
    }

    pub fn value(&self) -> Value {
        match self.shape() {
            None => Value::Null,
            Some(Shape::Scalar(value)) => value.clone(),
            Some(Shape::List(_)) => self.items().iter().map(Self::value).collect(),
            Some(Shape::Map(_)) => {
                self.entries().into_iter().flatten().map(|(key, node)| (key, node.value())).collect()
            }
        }
    }

    pub fn text(&self) -> Result<Option<String>, Error> {
        match self.value() {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
            Value::Array(_) | Value::Object(_) => Err(self.error("must be one value")),
            other => Ok(Some(other.to_string())),
        }
    }

    pub fn required_text(&self) -> Result<String, Error> {
        self.text()?.ok_or_else(|| self.error("is missing"))
    }

    fn parsed<T>(&self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>, Error> {
        self.text()?
            .map(|text| parse(&text).ok_or_else(|| self.error(format!("must be {what}; got `{text}`"))))
            .transpose()
    }

    pub fn number(&self) -> Result<Option<f64>, Error> {
        self.parsed("a number such as 1.5", |text| {
            text.trim_start_matches('$').parse().ok().filter(|it| (0.0..1e15).contains(it))
        })
    }

    pub fn required_number(&self) -> Result<f64, Error> {
        self.number()?.ok_or_else(|| self.error("is empty; give a number, or remove the line"))
    }

    pub fn count(&self, least: u32, most: u32) -> Result<Option<u32>, Error> {
        let written = self.tree.and_then(|tree| self.document.text.get(tree.span.clone())).unwrap_or_default();
        if may_be_thousands(written.trim_matches(['"', '\'', ' '])) {
            return Err(self.error(format!("is {written}, which may or may not be thousands; write only its digits")));
        }
        let is_valid = |number: &f64| number.fract() == 0.0 && (least.into()..=most.into()).contains(number);
        self.parsed(&format!("a whole number from {least} to {most}"), |text| {
            text.parse().ok().filter(is_valid).map(|it| it as u32)
        })
    }

    pub fn flag(&self) -> Result<bool, Error> {
        Ok(self.parsed("yes or no", parse_flag)?.unwrap_or(false))
    }
}
