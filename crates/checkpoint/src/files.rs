//! A model's files by name, as paths, text or settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tailrace_arch::Config;

use crate::Error;
use crate::read::read_text;
use crate::store::{Store, stays_inside};

/// The file that marks a compiled model.
const MANIFEST_FILE: &str = "tailrace.json";

/// A model in one file, such as GGUF, which stands in for a checkpoint's small files.
pub(crate) trait SingleFile: Send + Sync {
    /// What the checkpoint's file of this name would hold, and the path to blame for it.
    fn read(&self, name: &str) -> Result<Option<(PathBuf, String)>, Error>;
}

/// They are fetched as they are asked for.
#[derive(Clone)]
pub struct Files {
    name: String,
    store: Arc<dyn Store>,
    pub(crate) single_file: Option<Arc<dyn SingleFile>>,
}

impl Files {
    pub fn new(name: &str, store: Box<dyn Store>) -> Self {
        Self { name: name.to_owned(), store: store.into(), single_file: None }
    }

    /// The name that the user gave the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// The model's folder, once that has those of these files that exist. `None` for a GGUF file and for the hub.
    pub fn folder_with(&self, names: &[&str]) -> Result<Option<&Path>, Error> {
        self.check_inside(names)?;
        if self.single_file.is_some() { Ok(None) } else { self.store.folder_with(names) }
    }

    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        self.check_inside(&[name])?;
        if self.single_file.is_some() { Ok(None) } else { self.store.file(name) }
    }

    fn check_inside(&self, names: &[&str]) -> Result<(), Error> {
        match names.iter().find(|name| !stays_inside(name)) {
            Some(name) => Err(Error::Missing(format!("{} names the file `{name}`, which is outside it", self.name))),
            None => Ok(()),
        }
    }

    pub fn lacks(&self, what: &str) -> Error {
        Error::Missing(format!("{} has no {what}{}", self.name, self.store.why_lacking(what).unwrap_or_default()))
    }

    pub fn require(&self, name: &str) -> Result<PathBuf, Error> {
        self.file(name)?.ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn require_all(&self, names: &[&str]) -> Result<Vec<PathBuf>, Error> {
        // Files that are asked for together are fetched at the same time.
        self.folder_with(names)?;
        names.iter().map(|name| self.require(name)).collect()
    }

    pub(crate) fn is_compiled(&self) -> Result<bool, Error> {
        Ok(self.folder_with(&[MANIFEST_FILE])?.is_some_and(|folder| folder.join(MANIFEST_FILE).is_file()))
    }

    /// A text file's contents, and the path to blame for them.
    pub fn read(&self, name: &str) -> Result<Option<(PathBuf, String)>, Error> {
        match &self.single_file {
            Some(file) => file.read(name),
            None => self.file(name)?.map(|path| read_text(&path).map(|text| (path, text))).transpose(),
        }
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(self.read(name)?.map(|(_, text)| text))
    }

    /// A JSON file of settings, tokens or tensors. Letter case counts in its keys, as it does for transformers.
    pub fn optional_config(&self, name: &str) -> Result<Option<Config>, Error> {
        Ok(self.read(name)?.map(|(path, text)| Config::parse(path, &text)).transpose()?)
    }

    pub(crate) fn config_or_empty(&self, name: &str) -> Result<Config, Error> {
        Ok(self.optional_config(name)?.unwrap_or_else(|| Config::new(self.name().into(), Default::default())))
    }

    pub(crate) fn config(&self) -> Result<Config, Error> {
        self.optional_config("config.json")?.ok_or_else(|| self.lacks("config.json"))
    }
}
