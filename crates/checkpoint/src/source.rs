//! Where a model's files come from.

use std::path::{Component, Path, PathBuf};

use crate::hub::{HubSettings, Repo};
use crate::{Config, Error, ModelSpec, Tensors, TextFiles, family};

/// A folder, or a repository on the hub whose files are fetched as they are asked for.
pub struct Source {
    name: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repo>),
}

impl Source {
    /// A folder of that name wins over a hub id.
    pub fn open(model: &str, revision: Option<&str>, settings: HubSettings) -> Result<Self, Error> {
        let path = Path::new(model);
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else if path.exists() {
            return Err(Error::bad_file(
                path,
                "this is a file; name the folder that holds config.json and the weights",
            ));
        } else if Repo::is_valid_id(model) {
            Place::Hub(Box::new(Repo::open(model, revision.unwrap_or("main"), settings)?))
        } else {
            return Err(Error::Missing(format!("`{model}` is neither a folder nor a hub id such as `owner/name`")));
        };
        Ok(Self { name: model.to_owned(), place })
    }

    /// Reads only `config.json`, so that an unsupported model is refused before its weights are fetched.
    pub fn spec(&self) -> Result<ModelSpec, Error> {
        family::spec(&Config::read(&self.require("config.json")?)?)
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        TextFiles::read(self)
    }

    /// Call this last: it marks the download as whole.
    pub fn tensors(&self) -> Result<Tensors, Error> {
        let tensors = Tensors::open(self)?;
        if let Place::Hub(repo) = &self.place {
            repo.remember();
        }
        Ok(tensors)
    }

    /// Every file that `spec` and `text_files` read.
    pub fn small_files(&self) -> Result<Vec<PathBuf>, Error> {
        TextFiles::NAMES.into_iter().filter_map(|name| self.file(name).transpose()).collect()
    }

    pub fn folder(&self) -> Option<&Path> {
        match &self.place {
            Place::Folder(folder) => Some(folder),
            Place::Hub(_) => None,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        if !stays_inside(name) {
            return Err(Error::Missing(format!("{} names the file `{name}`, which is outside it", self.name)));
        }
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Place::Hub(repo) => repo.file(name),
        }
    }

    pub(crate) fn require(&self, name: &str) -> Result<PathBuf, Error> {
        self.file(name)?.ok_or_else(|| {
            let why = match &self.place {
                Place::Hub(repo) => repo.why_offline().map(|error| format!(" in the cache: {error}")),
                Place::Folder(_) => None,
            };
            Error::Missing(format!("{} has no {name}{}", self.name, why.unwrap_or_default()))
        })
    }

    pub(crate) fn optional_config(&self, name: &str) -> Result<Option<Config>, Error> {
        self.file(name)?.map(|path| Config::read(&path)).transpose()
    }
}

/// Whether joining `relative` to a folder gives a path inside that folder.
pub(crate) fn stays_inside(relative: &str) -> bool {
    let mut components = Path::new(relative).components();
    !relative.is_empty() && components.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
