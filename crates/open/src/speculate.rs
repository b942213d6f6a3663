//! Where draft tokens come from: `--speculate`.

use tailrace_model::Drafting;

#[derive(Clone, Copy)]
pub(crate) enum Speculate<'a> {
    Off,
    /// Lookup, and the model's own drafter if it is loaded with one.
    With(Drafting),
    /// Lookup, and the draft model of this name.
    Model(&'a str),
}

impl<'a> Speculate<'a> {
    pub fn parse(value: Option<&'a str>) -> Self {
        let Some(value) = value.map(str::trim) else { return Self::With(Drafting::Auto) };
        match value.to_lowercase().as_str() {
            "off" => Self::Off,
            "lookup" => Self::With(Drafting::Off),
            "auto" => Self::With(Drafting::Auto),
            "mtp" => Self::With(Drafting::Mtp),
            "self" => Self::With(Drafting::Copy),
            _ => Self::Model(value),
        }
    }

    pub fn drafting(self) -> Drafting {
        if let Self::With(drafting) = self { drafting } else { Drafting::Off }
    }
}
