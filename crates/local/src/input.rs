//! Reads a request's fields, and refuses them in AWS's words.
//!
//! No structs are derived, since five in six of the fields that are read have a range, a length, a pattern or a set of
//! words, and AWS's refusal quotes that constraint with the value and the path. serde would need a type for each.

use std::fmt::Display;
use std::ops::RangeInclusive;

use chrono::DateTime;
use serde_json::Value;
use tailrace_aws::{is_resource_name, split_s3_uri};

use crate::protocol::Fault;
use crate::records::Location;

const QUOTED_CHARS: usize = 200;
/// Of a request that is stored as it came.
const MAX_STORED_BYTES: usize = 64 << 10;
const MAX_STORED_DEPTH: usize = 16;

pub(crate) struct Input<'a> {
    pub value: &'a Value,
    /// Such as `productionVariants.1.member.variantName`.
    path: String,
}

impl<'a> Input<'a> {
    pub fn new(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn at(&self, key: &str) -> Self {
        let (first, rest) = key.split_at(1);
        let path = format!("{}.{}{rest}", self.path, first.to_lowercase());
        Self { value: &self.value[key], path: path.trim_start_matches('.').to_owned() }
    }

    pub fn is_given(&self) -> bool {
        !self.value.is_null()
    }

    /// `None` if it is not given.
    pub fn maybe<T>(&self, read: impl FnOnce(&Self) -> Result<T, Fault>) -> Result<Option<T>, Fault> {
        self.is_given().then(|| read(self)).transpose()
    }

    pub fn must(&self, constraint: impl Display) -> Fault {
        let (value, constraint) = match self.value {
            Value::Null => ("null ".to_owned(), "not be null".to_owned()),
            Value::Array(_) | Value::Object(_) => (String::new(), constraint.to_string()),
            other => {
                let text = other.as_str().map_or(other.to_string(), str::to_owned);
                (format!("'{}' ", String::from_iter(text.chars().take(QUOTED_CHARS))), constraint.to_string())
            }
        };
        Fault::validation(format!(
            "1 validation error detected: Value {value}at '{}' failed to satisfy constraint: Member must {constraint}",
            self.path
        ))
    }

    pub fn text(&self) -> Result<&'a str, Fault> {
        self.value.as_str().ok_or_else(|| self.must("be a string"))
    }

    pub fn matching(&self, pattern: &str, fits: impl FnOnce(&str) -> bool) -> Result<&'a str, Fault> {
        Some(self.text()?)
            .filter(|text| fits(text))
            .ok_or_else(|| self.must(format!("satisfy regular expression pattern: {pattern}")))
    }

    pub fn name(&self) -> Result<&'a str, Fault> {
        match self.text()?.len() {
            ..=63 => self.matching("[a-zA-Z0-9](-*[a-zA-Z0-9]){0,62}", is_resource_name),
            _ => Err(self.must("have length less than or equal to 63")),
        }
    }

    pub fn location(&self) -> Result<Location, Fault> {
        let location = Some(self.text()?).filter(|uri| uri.len() <= 1024).and_then(location_of);
        location.ok_or_else(|| self.must("satisfy regular expression pattern: (https|s3)://([^/]+)/?(.*)"))
    }

    /// An object that is kept to describe something by, less its tags, which are kept apart.
    pub fn to_store(&self) -> Result<Value, Fault> {
        let fields = self.value.as_object().into_iter().flatten().filter(|(key, _)| *key != "Tags");
        let body = Value::from_iter(fields.map(|(key, value)| (key, value.clone())));
        let is_modest = depth(&body) <= MAX_STORED_DEPTH && body.to_string().len() <= MAX_STORED_BYTES;
        is_modest
            .then_some(body)
            .ok_or_else(|| Fault::validation("The request is over the limit of 64 KiB, or of 16 levels."))
    }

    /// For fields that would change how something runs. Others, such as `VpcConfig`, are kept and have no effect.
    pub fn refuse_any(&self, fields: &[&str]) -> Result<(), Fault> {
        fields.iter().find(|field| self.at(field).is_given()).map_or(Ok(()), |field| Err(Fault::unsupported(field)))
    }

    pub fn one_of(&self, words: &[&str]) -> Result<&'a str, Fault> {
        let word = Some(self.text()?).filter(|text| words.contains(text));
        word.ok_or_else(|| self.must(format!("satisfy enum value set: [{}]", words.join(", "))))
    }

    /// A form has its numbers as text.
    pub fn number(&self, range: RangeInclusive<f64>) -> Result<f64, Fault> {
        match self.value.as_f64().or_else(|| self.value.as_str()?.parse().ok()) {
            Some(number) if range.contains(&number) => Ok(number),
            Some(number) if number < *range.start() => {
                Err(self.must(format!("have value greater than or equal to {}", range.start())))
            }
            Some(_) => Err(self.must(format!("have value less than or equal to {}", range.end()))),
            None => Err(self.must("be a number")),
        }
    }

    pub fn integer(&self, range: RangeInclusive<u64>) -> Result<u64, Fault> {
        let number = self.number(*range.start() as f64..=*range.end() as f64)?;
        if number.fract() == 0.0 { Ok(number as u64) } else { Err(self.must("be a whole number")) }
    }

    /// In seconds since 1970.
    pub fn time(&self) -> Result<f64, Fault> {
        let spelled = self.value.as_str().and_then(|text| DateTime::parse_from_rfc3339(text).ok());
        spelled.map_or_else(|| self.number(0.0..=1e12), |time| Ok(time.timestamp_millis() as f64 / 1e3))
    }

    /// One that may be empty may be absent too.
    pub fn list(&self, len: RangeInclusive<usize>) -> Result<Vec<Self>, Fault> {
        let members = match self.value {
            Value::Array(members) => &members[..],
            Value::Null => &[],
            Value::String(text) if text.is_empty() => &[],
            _ => return Err(self.must("be a list")),
        };
        if members.len() < *len.start() {
            return Err(self.must(format!("have length greater than or equal to {}", len.start())));
        } else if members.len() > *len.end() {
            return Err(self.must(format!("have length less than or equal to {}", len.end())));
        }
        let member = |(index, value)| Self { value, path: format!("{}.{index}.member", self.path) };
        Ok((1..).zip(members).map(member).collect())
    }

    /// The page of `all` that `token` and `limit` ask for, and the next one's token.
    pub fn page<T>(
        &self,
        [token, limit]: [&str; 2],
        sizes: [u64; 2],
        all: Vec<T>,
    ) -> Result<(Vec<T>, Option<String>), Fault> {
        let [usual, most] = sizes;
        let start = self.at(token).maybe(|it| it.integer(0..=u32::MAX.into()))?.unwrap_or(0) as usize;
        let len = self.at(limit).maybe(|it| it.integer(1..=most))?.unwrap_or(usual) as usize;
        let next = (start + len < all.len()).then(|| (start + len).to_string());
        Ok((all.into_iter().skip(start).take(len).collect(), next))
    }
}

/// From `s3://BUCKET/KEY`, or either form of an object's URL.
pub(crate) fn location_of(uri: &str) -> Option<Location> {
    let (bucket, key) = match uri.strip_prefix("https://") {
        None => split_s3_uri(uri).filter(|(bucket, _)| !bucket.is_empty())?,
        Some(url) => {
            let (host, path) = url.split_once('/')?;
            host.rfind(".s3").map(|end| (&host[..end], path)).or_else(|| path.split_once('/'))?
        }
    };
    Some(Location { bucket: bucket.to_owned(), key: key.to_owned() })
}

fn depth(value: &Value) -> usize {
    let inner =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|fields| fields.values()));
    inner.map(|inner| 1 + depth(inner)).max().unwrap_or(0)
}
