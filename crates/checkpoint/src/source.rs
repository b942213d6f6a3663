//! Where a model's files come from.

use std::path::{Component, Path, PathBuf};

use crate::config::read_text;
use crate::generation::GenerationConfig;
use crate::gguf::Gguf;
use crate::hub::{HubSettings, Repo};
use crate::mirror::{Mirror, split_s3_uri};
use crate::tokenizer::TokenizerSettings;
use crate::{CONTAINER_MODEL, Config, Error, ModelSpec, Tensors, TextFiles, archive, family, text};

/// transformers applies the PEFT adapter that this file describes to the weights beside it.
pub(crate) const ADAPTER_FILE: &str = "adapter_config.json";
/// The file that marks a compiled model.
const MANIFEST_FILE: &str = "tailrace.json";

/// A model's files, which are fetched as they are asked for.
pub struct Source {
    name: String,
    place: Place,
    /// It stands in for all other files.
    gguf: Option<Gguf>,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repo>),
    S3(Box<Mirror>),
}

fn has_ending(name: &str, ending: &str) -> bool {
    name.to_lowercase().ends_with(ending)
}

const ARCHIVE_ENDINGS: [&str; 3] = [".tar.gz", ".tgz", ".mar"];

fn is_archive(name: &str) -> bool {
    ARCHIVE_ENDINGS.iter().any(|ending| has_ending(name, ending))
}

/// The name less its ending, if it is that of a model in one file.
pub fn stem_of_model_file(name: &str) -> Option<&str> {
    let ending = ARCHIVE_ENDINGS.into_iter().chain([".gguf"]).find(|ending| has_ending(name, ending))?;
    name.get(..name.len().checked_sub(ending.len())?)
}

impl Place {
    /// Also returns the name of the model's one file, if `model` names one. A folder or file wins over a hub id.
    fn of<'a>(
        model: &'a str,
        revision: Option<&str>,
        settings: &HubSettings,
    ) -> Result<(Self, Option<&'a str>), Error> {
        let (path, is_file) = (Path::new(model), has_ending(model, ".gguf") || is_archive(model));
        // A file on the hub follows its repository's id.
        let in_repo =
            model.match_indices('/').nth(1).filter(|_| is_file).map(|(at, _)| (&model[..at], &model[at + 1..]));
        let (id, first_file) = in_repo.unwrap_or((model, "config.json"));
        if let Some((bucket, key)) = split_s3_uri(model) {
            let (prefix, file) = if is_file { key.rsplit_once('/').unwrap_or(("", key)) } else { (key, "") };
            Ok((Self::S3(Mirror::open(bucket, prefix, settings)?.into()), Some(file).filter(|file| !file.is_empty())))
        } else if path.is_dir() {
            Ok((Self::Folder(path.to_owned()), None))
        } else if path.exists() && is_file {
            Ok((Self::Folder(path.with_file_name("")), model.rsplit('/').next()))
        } else if path.exists() {
            Err(Error::bad_file(
                path,
                "name a .gguf, .tar.gz or .mar file, or the folder that holds config.json and the weights",
            ))
        } else if Repo::is_valid_id(id) && !(is_file && in_repo.is_none()) && stays_inside(first_file) {
            let repo = Repo::open(id, revision.unwrap_or("main"), first_file, settings.clone())?;
            Ok((Self::Hub(repo.into()), in_repo.map(|(_, file)| file)))
        } else {
            Err(Error::Missing(format!(
                "`{model}` is neither a folder, a file, s3://bucket/prefix nor a hub id such as `owner/name`"
            )))
        }
    }
}

impl Source {
    pub fn open(model: &str, revision: Option<&str>, settings: HubSettings) -> Result<Self, Error> {
        let (mut source, file) = Self::unpacked(model, revision, &settings)?;
        let gguf = match (file, &source.place) {
            (None, Place::Folder(folder)) => only_gguf(folder),
            (named, _) => named.map(str::to_owned),
        };
        source.gguf = gguf.map(|name| Gguf::open(&name, |name| source.require(name))).transpose()?;
        Ok(source)
    }

    /// Also returns the name of the GGUF file, if `model` names one.
    fn unpacked<'a>(
        model: &'a str,
        revision: Option<&str>,
        settings: &HubSettings,
    ) -> Result<(Self, Option<&'a str>), Error> {
        let (place, mut file) = Place::of(model, revision, settings)?;
        let mut source = Self { name: model.to_owned(), place, gguf: None };
        if let Some(name) = file.take_if(|name| is_archive(name)) {
            source.place = Place::Folder(archive::unpack(&source.require(name)?, settings)?);
        }
        Ok((source, file))
    }

    /// The files of a folder, an archive or a prefix in S3, where a server's settings may lie beside a model.
    pub(crate) fn of_package(model: &str, settings: &HubSettings) -> Result<Option<Self>, Error> {
        if has_ending(model, ".gguf") || !(split_s3_uri(model).is_some() || Path::new(model).exists()) {
            return Ok(None);
        }
        let (mut source, _) = Self::unpacked(model, None, settings)?;
        if let Place::Folder(folder) = source.place {
            source.place = Place::Folder(archive::model_folder(folder));
        }
        Ok(Some(source))
    }

    /// The MODEL that lies at this path within it, if one does.
    pub(crate) fn model_at(&self, relative: &str) -> Result<Option<String>, Error> {
        // Settings that were written for a container name their own folder so.
        let relative =
            Path::new(relative).strip_prefix(CONTAINER_MODEL).ok().and_then(Path::to_str).unwrap_or(relative);
        Ok(match &self.place {
            Place::Folder(folder) => {
                let path = PathBuf::from_iter(folder.join(relative).components());
                (path.is_file() || holds_model(&path)).then(|| path.to_string_lossy().into_owned())
            }
            _ => {
                let relative = relative.trim_start_matches("./").trim_matches(['/', '.']);
                let config = Path::new(relative).join("config.json");
                self.file(&config.to_string_lossy())?.map(|_| format!("{}/{relative}", self.name.trim_end_matches('/')))
            }
        })
    }

    /// Reads only small files, so that an unsupported model is refused before its weights are fetched.
    pub fn spec(&self) -> Result<ModelSpec, Error> {
        self.refuse_adapter()?;
        let config = self.config()?;
        let spec = family::spec(config.clone())?;
        // A compiled model cannot be edited, so what an earlier release let pass must still open.
        if !self.is_gguf() && !self.is_compiled()? {
            family::refuse_unsupported(&config)?;
            TokenizerSettings::read(self)?.refuse_unsupported()?;
            if spec.classifier.is_none() {
                GenerationConfig::read(self)?.refuse_unsupported()?;
            }
        }
        Ok(spec)
    }

    fn refuse_adapter(&self) -> Result<(), Error> {
        // A GGUF file is a whole model, whatever lies beside it.
        if !self.is_gguf() && self.file(ADAPTER_FILE)?.is_some() {
            return Err(adapter_refusal(&self.name));
        }
        Ok(())
    }

    pub(crate) fn is_compiled(&self) -> Result<bool, Error> {
        Ok(self.folder_with(&[MANIFEST_FILE])?.is_some_and(|folder| folder.join(MANIFEST_FILE).is_file()))
    }

    pub fn text_files(&self) -> Result<TextFiles, Error> {
        TextFiles::read(self)
    }

    /// The `tokenizer.json` of [`TextFiles`]. A file of that name needs no other beside it.
    pub fn tokenizer(&self) -> Result<String, Error> {
        text::required_tokenizer(self, &TokenizerSettings::read(self)?)
    }

    /// Call this last: it marks the download as whole.
    pub fn tensors(&self) -> Result<Tensors, Error> {
        let tensors = match &self.gguf {
            Some(gguf) => Tensors::new(&self.name, gguf.tensors(&self.spec()?)?),
            None => Tensors::open(self)?,
        };
        if let Place::Hub(repo) = &self.place {
            repo.remember();
        }
        Ok(tensors)
    }

    /// The names and contents of files that give the same `spec` and `text_files`.
    pub fn small_files(&self) -> Result<Vec<(&'static str, String)>, Error> {
        let file = |name| text::file(self, name).map(|text| Some((name, text?))).transpose();
        TextFiles::NAMES.into_iter().filter_map(file).collect()
    }

    /// The model's folder, once that has those of these files that exist. `None` for a GGUF file and for the hub.
    pub fn folder_with(&self, names: &[&str]) -> Result<Option<&Path>, Error> {
        if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
            return Err(Error::Missing(format!("{} names the file `{name}`, which is outside it", self.name)));
        }
        match &self.place {
            _ if self.gguf.is_some() => Ok(None),
            Place::Folder(folder) => Ok(Some(folder)),
            Place::S3(mirror) => mirror.fetch(names).map(|()| Some(&*mirror.files)),
            Place::Hub(_) => Ok(None),
        }
    }

    /// The folder that has the model's files, once all are there: of a hub model, those that Tailrace reads.
    pub fn whole_folder(&self) -> Result<PathBuf, Error> {
        self.refuse_adapter()?;
        self.small_files().and_then(|_| self.tensors())?;
        Ok(self.require("config.json")?.with_file_name(""))
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        match (self.folder_with(&[name])?, &self.place) {
            (None, Place::Hub(repo)) => repo.file(name),
            (folder, _) => Ok(folder.map(|folder| folder.join(name)).filter(|path| path.is_file())),
        }
    }

    pub(crate) fn lacks(&self, what: &str) -> Error {
        let why = match &self.place {
            Place::Hub(repo) => repo.why_offline().map(|error| format!(" in the cache: {error}")),
            Place::S3(mirror) if mirror.is_denied() => {
                Some(", or may not be read; check the AWS credentials and their s3:GetObject".to_owned())
            }
            Place::S3(_) if what == "config.json" => Some("; for a GGUF file or an archive, name the file".to_owned()),
            _ => None,
        };
        Error::Missing(format!("{} has no {what}{}", self.name, why.unwrap_or_default()))
    }

    fn require(&self, name: &str) -> Result<PathBuf, Error> {
        self.file(name)?.ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn require_all(&self, names: &[&str]) -> Result<Vec<PathBuf>, Error> {
        // Together they come sooner.
        self.folder_with(names)?;
        names.iter().map(|name| self.require(name)).collect()
    }

    /// A text file's contents, and the path to blame for them.
    pub(crate) fn read(&self, name: &str) -> Result<Option<(PathBuf, String)>, Error> {
        match &self.gguf {
            Some(gguf) => Ok(gguf.file(name)?.map(|value| (gguf.path(), value.to_string()))),
            None => self.file(name)?.map(|path| read_text(&path).map(|text| (path, text))).transpose(),
        }
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(self.read(name)?.map(|(_, text)| text))
    }

    /// A JSON file whose keys are names of tokens or tensors.
    pub(crate) fn table(&self, name: &str) -> Result<Option<Config>, Error> {
        self.read(name)?.map(|(path, text)| Config::parse(path, &text)).transpose()
    }

    /// A JSON file of settings. Ask for them in lower case.
    pub(crate) fn optional_config(&self, name: &str) -> Result<Option<Config>, Error> {
        Ok(self.table(name)?.map(Config::with_lower_case_keys))
    }

    pub(crate) fn config_or_empty(&self, name: &str) -> Result<Config, Error> {
        Ok(self.optional_config(name)?.unwrap_or_else(|| Config::new(self.name().into(), Default::default())))
    }

    pub(crate) fn config(&self) -> Result<Config, Error> {
        self.optional_config("config.json")?.ok_or_else(|| self.lacks("config.json"))
    }
}

pub(crate) fn adapter_refusal(model: &str) -> Error {
    Error::Setting(format!(
        "{model} has an {ADAPTER_FILE}, and adapters are not supported; merge it into its base model with PEFT's \
        `merge_and_unload`, or name a folder that has the base model alone"
    ))
}

pub(crate) fn holds_model(folder: &Path) -> bool {
    folder.join("config.json").exists() || only_gguf(folder).is_some()
}

/// The GGUF model of a folder that has one and no checkpoint, as a SageMaker container may be given.
fn only_gguf(folder: &Path) -> Option<String> {
    let names = folder.read_dir().ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let is_first = |name: &String| has_ending(name, ".gguf") && (!name.contains("-of-") || name.contains("-00001-of-"));
    // The other part of a model that reads images.
    let names = names.filter(|name| !name.starts_with("mmproj"));
    let [name] = Vec::from_iter(names.filter(is_first)).try_into().ok()?;
    (!folder.join("config.json").exists()).then_some(name)
}

/// Whether joining `relative` to a folder gives a path inside that folder.
pub(crate) fn stays_inside(relative: &str) -> bool {
    let mut components = Path::new(relative).components();
    !relative.is_empty() && components.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
