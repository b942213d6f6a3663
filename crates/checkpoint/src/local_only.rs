//! Takes the place of `hub` and `mirror` in a build without the `fetch` feature. Neither can be opened.

#[path = "hub/settings.rs"]
mod settings;

use std::convert::Infallible;
use std::path::PathBuf;

pub use settings::HubSettings;

use crate::Error;

fn cannot_fetch(name: &str) -> Error {
    Error::Missing(format!("`{name}` is not a local model, and this build lacks the `fetch` feature"))
}

pub(crate) fn split_s3_uri(uri: &str) -> Option<(&str, &str)> {
    uri.strip_prefix("s3://").map(|location| (location, ""))
}

pub(crate) struct Repo(Infallible);

impl Repo {
    pub fn is_valid_id(_id: &str) -> bool {
        true
    }

    pub fn open(id: &str, _revision: &str, _first_file: &str, _settings: HubSettings) -> Result<Self, Error> {
        Err(cannot_fetch(id))
    }

    pub fn why_offline(&self) -> Option<&Error> {
        match self.0 {}
    }

    pub fn remember(&self) {}

    pub fn file(&self, _name: &str) -> Result<Option<PathBuf>, Error> {
        match self.0 {}
    }
}

pub(crate) struct Mirror {
    pub files: PathBuf,
    never: Infallible,
}

impl Mirror {
    pub fn open(bucket: &str, _prefix: &str, _settings: &HubSettings) -> Result<Self, Error> {
        Err(cannot_fetch(bucket))
    }

    pub fn is_denied(&self) -> bool {
        match self.never {}
    }

    pub fn fetch(&self, _names: &[&str]) -> Result<(), Error> {
        match self.never {}
    }
}
