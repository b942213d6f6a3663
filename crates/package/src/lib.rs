//! A model as it was packed for another server: TorchServe's, LMI's or TGI's. Their settings are read, and their code never runs.

mod adapters;
mod entries;
mod meaning;

use std::path::{Path, PathBuf};
use std::time::Duration;

use tailrace_checkpoint::{Error, Files, holds_model};
use tailrace_fetch::{CONTAINER_MODEL, HubSettings, SETTINGS_FILES, is_hub_id};

use self::entries::Entry;

const MANIFEST: &str = SETTINGS_FILES[0];
const PROPERTIES: &str = SETTINGS_FILES[1];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Package {
    /// The MODEL to load. For a plain model it is the name that was given, and all else is unset.
    pub model: String,
    pub names: Vec<String>,
    /// If it is TorchServe's.
    pub version: Option<String>,
    pub revision: Option<String>,
    pub weights: Option<&'static str>,
    pub context: Option<usize>,
    pub max_batch: Option<usize>,
    pub max_queue: Option<usize>,
    pub prefix_cache: Option<bool>,
    /// The most devices to split the model over.
    pub tensor_parallel: Option<usize>,
    /// For a request in plain text.
    pub new_tokens: Option<usize>,
    pub response_timeout: Option<Duration>,
    pub dialect: Option<&'static str>,
    /// `json`, `jsonlines` or `sse`.
    pub lmi_format: Option<&'static str>,
    pub lmi_is_tgi_compatible: bool,
    /// Each LoRA adapter's name, and its folder, hub id or place in S3.
    pub adapters: Vec<(String, String)>,
    /// What became of each setting, a line each.
    pub notes: Vec<String>,
}

impl Package {
    /// `variables` are a container's environment. They override the files, and may name the model.
    pub fn open(model: Option<&str>, variables: &[(String, String)], hub: &HubSettings) -> Result<Self, Error> {
        let (folder, config_file) = model.map(split_config_file).transpose()?.unzip();
        let source = folder.map(|folder| tailrace_fetch::open_package(folder, hub)).transpose()?.flatten();
        let mut package = Self::default();
        let mut entries = Vec::new();
        if let Some(source) = &source {
            source.folder_with(&SETTINGS_FILES)?;
            package.read_files(source, config_file.flatten(), &mut entries)?;
        }
        entries.extend(entries::of_environment(variables));
        let places = meaning::apply(&entries, &mut package)?;
        package.model = find_model(folder, source.as_ref(), &places)?;
        let (adapters, note) = adapters::find(&entries, source.as_ref())?;
        package.adapters = adapters;
        package.notes.extend(note);
        let is_used = |place: &&ModelLocation<'_>| {
            package.model.contains(entries::text(&place.entry.value).trim_matches(['.', '/']))
        };
        let passed_over = places.iter().filter(|place| !is_used(place));
        // A URL may hold credentials.
        let shown =
            if package.model.starts_with("http") && package.model.contains("://") { "a URL" } else { &package.model };
        let notes =
            Vec::from_iter(passed_over.map(|place| place.entry.describe(format!("is not used: the model is {shown}"))));
        package.notes.extend(notes);
        Ok(package)
    }

    /// The environment that gives a container these settings without their files.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let count = |count: Option<usize>| count.map(|count| count.to_string());
        let lmis = [
            ("OPTION_MAX_NEW_TOKENS", count(self.new_tokens)),
            ("OPTION_PREDICT_TIMEOUT", self.response_timeout.map(|timeout| timeout.as_secs().to_string())),
            ("OPTION_OUTPUT_FORMATTER", self.lmi_format.map(str::to_owned)),
            ("OPTION_TGI_COMPAT", self.lmi_is_tgi_compatible.then(|| "true".to_owned())),
        ];
        // Any of those would otherwise make it `lmi`.
        let dialect = self.dialect.or(lmis.iter().any(|(_, value)| value.is_some()).then_some("tgi"));
        let adapters = Vec::from_iter(self.adapters.iter().map(|(name, place)| format!("{name}={place}")));
        let own = [
            ("LORA_ADAPTERS", (!adapters.is_empty()).then(|| adapters.join(","))),
            ("TAILRACE_CONTEXT", count(self.context)),
            ("TAILRACE_MAX_BATCH", count(self.max_batch)),
            ("TAILRACE_MAX_QUEUE", count(self.max_queue)),
            ("TAILRACE_PREFIX_CACHE", self.prefix_cache.map(|is_on| is_on.to_string())),
            // Unlike our own flag, it is cut to the devices that exist.
            ("NUM_SHARD", count(self.tensor_parallel)),
            ("TAILRACE_DIALECT", dialect.map(str::to_owned)),
        ];
        own.into_iter().chain(lmis).filter_map(|(name, value)| Some((name, value?))).collect()
    }

    fn read_files(
        &mut self,
        source: &Files,
        mut config_file: Option<String>,
        entries: &mut Vec<Entry>,
    ) -> Result<(), Error> {
        if let Some(model) =
            source.optional_config(MANIFEST)?.map(|manifest| manifest.section("model")).transpose()?.flatten()
        {
            self.names.extend(model.optional::<String>("modelName")?);
            self.version = Some(model.value("modelVersion").map_or("1.0".to_owned(), entries::text));
            config_file = config_file.or(model.optional("configFile")?);
        }
        let found = match config_file {
            Some(name) => Some(source.read(&name)?.ok_or_else(|| source.lacks(&name))?),
            None => SETTINGS_FILES[2..].iter().find_map(|name| source.read(name).transpose()).transpose()?,
        };
        if let Some((path, text)) = found {
            entries.extend(entries::of_yaml(&path, &text)?);
            self.version.get_or_insert_with(|| "1.0".to_owned());
        }
        if self.version.is_some() {
            self.notes.push(
                "TorchServe: a Python handler is not run; Tailrace loads the checkpoint and answers by itself"
                    .to_owned(),
            );
        }
        if let Some((path, text)) = source.read(PROPERTIES)? {
            entries.extend(entries::of_properties(&path, &text)?);
        }
        Ok(())
    }
}

/// A settings file stands for its folder.
fn split_config_file(model: &str) -> Result<(&str, Option<String>), Error> {
    let (path, (folder, name)) = (Path::new(model), model.rsplit_once('/').unwrap_or((".", model)));
    let folder = if folder.is_empty() { "/" } else { folder };
    match path.extension().filter(|_| path.is_file()).map(|ending| ending.to_string_lossy().to_lowercase()).as_deref() {
        Some("yaml" | "yml") => Ok((folder, Some(name.to_owned()))),
        Some("properties") if name == PROPERTIES => Ok((folder, None)),
        Some("properties") => Err(Error::bad_file(
            path,
            "this sets up a TorchServe process, and is no model; name the folders or archives in its `model_store`, \
            with --host and --port for its `inference_address`",
        )),
        _ => Ok((model, None)),
    }
}

/// A setting that says where the model is.
struct ModelLocation<'a> {
    entry: &'a Entry,
    kind: LocationKind,
}

/// In the order in which they are tried. The package's own folder comes before the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LocationKind {
    /// In the package, or else any MODEL.
    Id,
    Checkpoint,
    Path,
    Fallback,
}

fn find_model(given: Option<&str>, source: Option<&Files>, places: &[ModelLocation<'_>]) -> Result<String, Error> {
    let within = |relative: &str| {
        source.filter(|_| !relative.contains("://")).map_or(Ok(None), |source| model_at(source, relative))
    };
    let named = |kind| places.iter().rfind(|place| place.kind == kind).map(|place| entries::text(&place.entry.value));
    if let Some(id) = named(LocationKind::Id) {
        return Ok(within(&id)?.unwrap_or(id));
    }
    for relative in [LocationKind::Checkpoint, LocationKind::Path].into_iter().filter_map(named).chain([String::new()])
    {
        if let Some(model) = within(&relative)? {
            // A plain model keeps the name that it was given, unless it lies one folder further in.
            let is_itself = relative.is_empty()
                && given.is_some_and(|given| !Path::new(given).is_dir() || Path::new(given) == Path::new(&model));
            return Ok(given.filter(|_| is_itself).map_or(model, str::to_owned));
        }
    }
    let missing = places.iter().filter(|place| place.kind < LocationKind::Fallback).min_by_key(|place| place.kind);
    if let Some(ModelLocation { entry, kind }) = missing {
        let place = entries::text(&entry.value);
        // vLLM's handler takes a hub id there.
        if *kind == LocationKind::Path && is_hub_id(&place) && place.contains('/') {
            return Ok(place);
        }
        let package = given.unwrap_or("the package");
        return Err(entry.error(format!(
            "is `{place}`, and {package} has no config.json there; put the checkpoint in that folder"
        )));
    }
    let fallback = named(LocationKind::Fallback).filter(|_| source.is_some() || given.is_none());
    fallback.or(given.map(str::to_owned)).ok_or_else(|| {
        Error::Missing(format!(
            "name a model, as in `tailrace serve HuggingFaceTB/SmolLM2-360M-Instruct`; \
            {CONTAINER_MODEL} has none and HF_MODEL_ID is not set"
        ))
    })
}

/// The MODEL that lies at this path within a package, if one does.
fn model_at(package: &Files, relative: &str) -> Result<Option<String>, Error> {
    // Settings that were written for a container name their own folder so.
    let relative = Path::new(relative).strip_prefix(CONTAINER_MODEL).ok().and_then(Path::to_str).unwrap_or(relative);
    if let Some(folder) = package.store().local_folder() {
        let path = PathBuf::from_iter(folder.join(relative).components());
        return Ok((path.is_file() || holds_model(&path)).then(|| path.to_string_lossy().into_owned()));
    }
    let relative = relative.trim_start_matches("./").trim_matches(['/', '.']);
    let config = package.file(&Path::new(relative).join("config.json").to_string_lossy())?;
    Ok(config.map(|_| format!("{}/{relative}", package.name().trim_end_matches('/'))))
}
