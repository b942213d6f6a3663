use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::files::{Document, Node, TextFile, is_alike};

/// In US dollars.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Price {
    Hourly { hourly: f64, source: String },
    Tokens { per_million_prompt_tokens: f64, per_million_output_tokens: f64, source: String },
}

impl From<tailrace_aws::Price> for Price {
    fn from(tailrace_aws::Price { hourly, source }: tailrace_aws::Price) -> Self {
        Self::Hourly { hourly, source }
    }
}

/// FMBench's `pricing.yml`, over AWS's list prices.
#[derive(Default)]
pub struct Pricing {
    given: BTreeMap<String, Price>,
    /// Those that were looked up. The built-in table has some others.
    listed: BTreeMap<String, Price>,
}

impl Pricing {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(TextFile::open(path)?)
    }

    pub(crate) fn parse(mut file: TextFile) -> Result<Self, Error> {
        let text = file.whole()?;
        let document = Document::parse(&file.name, &text)?;
        let source = Path::new(&file.name).file_name().unwrap_or_default().to_string_lossy();
        let prices = Self::of(&document.root().require("pricing")?, &source)?;
        // A line that has lost its indentation is a price that would go unseen.
        match document.root().entries()?.into_iter().find(|(key, _)| !is_alike(key, "pricing")) {
            Some((_, stray)) => Err(stray.error("is outside `pricing`; indent it, or remove it")),
            None => Ok(prices),
        }
    }

    /// Older configs list the instance types directly.
    pub(crate) fn of(pricing: &Node<'_>, source: &str) -> Result<Self, Error> {
        const SECTIONS: [&str; 2] = ["instance_based", "token_based"];
        let is_section = |key: &str| SECTIONS.iter().any(|section| is_alike(key, section));
        let hourly = |price: &Node<'_>| {
            Ok::<_, Error>(Price::Hourly { hourly: price.required_number()?, source: source.into() })
        };
        let by_token = |price: &Node<'_>| {
            let per_million = |key| Ok::<_, Error>(price.require(key)?.required_number()? * 1e3);
            Ok(Price::Tokens {
                per_million_prompt_tokens: per_million("input-per-1k-tokens")?,
                per_million_output_tokens: per_million("output-per-1k-tokens")?,
                source: source.into(),
            })
        };

        let mut prices = Self::default();
        for (key, node) in pricing.entries()? {
            if is_section(key) {
                for (name, price) in node.entries()? {
                    let read = if is_alike(key, SECTIONS[0]) { hourly(&price) } else { by_token(&price) };
                    prices.add(name, &price, read?)?;
                }
            } else if node.is_map() {
                return Err(node.error("is neither `instance_based` nor `token_based`"));
            } else {
                prices.add(key, &node, hourly(&node)?)?;
            }
        }
        Ok(prices)
    }

    fn add(&mut self, name: &str, node: &Node<'_>, price: Price) -> Result<(), Error> {
        match self.given.insert(name.trim().to_lowercase(), price.clone()) {
            Some(earlier) if earlier != price => Err(node.error("has another price above; keep one")),
            _ => Ok(()),
        }
    }

    pub fn add_listed(&mut self, instance_type: &str, price: tailrace_aws::Price) {
        self.listed.insert(instance_type.to_owned(), price.into());
    }

    /// Whether it was read from a file that lacks this name.
    pub fn lacks(&self, name: &str) -> bool {
        !self.given.is_empty() && !self.given.contains_key(&name.trim().to_lowercase())
    }

    /// Of an instance type or a model.
    pub fn find(&self, name: &str) -> Option<Price> {
        let name = name.trim().to_lowercase();
        let built_in = || tailrace_aws::Price::from_table(&name).map(Price::from);
        self.given.get(&name).or(self.listed.get(&name)).cloned().or_else(built_in)
    }
}
