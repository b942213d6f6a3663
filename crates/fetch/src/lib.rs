//! Brings a model's files to this machine: from the Hugging Face hub, from S3, or out of an archive.

mod archive;
mod hub;
pub mod inventory;
mod mirror;
mod shared;

use std::path::{Path, PathBuf};

pub use archive::{SETTINGS_FILES, extract_tar_gz};
pub use hub::{HubSettings, is_hub_id};
pub use shared::{name_for, progress_bar};
use tailrace_aws::split_s3_uri;
use tailrace_checkpoint::{ADAPTER_FILE, Adapter, Error, Files, Folder, Source, Store, has_ending, stays_inside};

use crate::hub::{Repo, split_tag, tagged_file};
use crate::mirror::Mirror;

/// Where SageMaker puts a model's artifacts.
pub const CONTAINER_MODEL: &str = "/opt/ml/model";
const ARCHIVE_ENDINGS: [&str; 3] = [".tar.gz", ".tgz", ".mar"];

/// Opens a hub id, which may have the tag of a GGUF file, or a folder, a GGUF file, an archive or a prefix in S3. Its
/// files are fetched as they are asked for. An adapter is opened with its base.
pub fn open(model: &str, revision: Option<&str>, settings: &HubSettings) -> Result<Source, Error> {
    let (files, gguf) = unpacked(model, revision, settings)?;
    if gguf.is_some() || files.file("config.json")?.is_some() || files.file(ADAPTER_FILE)?.is_none() {
        return Source::new(files, gguf.as_deref());
    }
    let adapter = Adapter::open(files)?;
    let (base, revision) = adapter.base()?;
    let (files, gguf) = unpacked(&base, revision.as_deref(), settings)
        .map_err(|error| Error::Missing(format!("cannot open the base of the adapter {model}: {error}")))?;
    Source::new(files, gguf.as_deref())?.with_adapter(adapter)
}

/// Fetches a LoRA adapter from wherever a model can be, and returns its folder on this machine.
pub fn adapter_folder(adapter: &str, settings: &HubSettings) -> Result<PathBuf, Error> {
    Adapter::open(unpacked(adapter, None, settings)?.0)?.folder()
}

/// The files of a folder, an archive or a prefix in S3, where a server's settings may lie beside a model.
pub fn open_package(model: &str, settings: &HubSettings) -> Result<Option<Files>, Error> {
    if has_ending(model, ".gguf") || !(split_s3_uri(model).is_some() || Path::new(model).exists()) {
        return Ok(None);
    }
    let (files, _) = unpacked(model, None, settings)?;
    Ok(Some(match files.store().local_folder() {
        Some(folder) => Files::new(model, Box::new(Folder(archive::model_folder(folder.to_owned())))),
        None => files,
    }))
}

/// The name less its ending, if it is that of a model in one file.
pub fn stem_of_model_file(name: &str) -> Option<&str> {
    let ending = ARCHIVE_ENDINGS.into_iter().chain([".gguf"]).find(|ending| has_ending(name, ending))?;
    name.get(..name.len().checked_sub(ending.len())?)
}

fn is_archive(name: &str) -> bool {
    ARCHIVE_ENDINGS.iter().any(|ending| has_ending(name, ending))
}

/// Also returns the name of the GGUF file, if `model` names one.
fn unpacked(model: &str, revision: Option<&str>, settings: &HubSettings) -> Result<(Files, Option<String>), Error> {
    let (store, file) = locate(model, revision, settings)?;
    let files = Files::new(model, store);
    match file.as_deref().filter(|name| is_archive(name)) {
        Some(name) => {
            Ok((Files::new(model, Box::new(Folder(archive::unpack(&files.require(name)?, settings)?))), None))
        }
        None => Ok((files, file)),
    }
}

/// Also returns the name of the model's one file, if `model` names one. A folder or file wins over a hub id.
fn locate(
    model: &str,
    revision: Option<&str>,
    settings: &HubSettings,
) -> Result<(Box<dyn Store>, Option<String>), Error> {
    let (path, revision) = (Path::new(model), revision.unwrap_or("main"));
    let is_file = has_ending(model, ".gguf") || is_archive(model);
    // A file on the hub follows its repository's id.
    let in_repo = model.match_indices('/').nth(1).filter(|_| is_file).map(|(at, _)| (&model[..at], &model[at + 1..]));
    let (id, first_file) = in_repo.unwrap_or((model, "config.json"));
    if let Some((bucket, key)) = split_s3_uri(model) {
        let (prefix, file) = if is_file { key.rsplit_once('/').unwrap_or(("", key)) } else { (key, "") };
        Ok((Box::new(Mirror::open(bucket, prefix, settings)?), Some(file.to_owned()).filter(|file| !file.is_empty())))
    } else if path.is_dir() {
        Ok((Box::new(Folder(path.to_owned())), None))
    } else if path.exists() && is_file {
        Ok((Box::new(Folder(path.with_file_name(""))), model.rsplit('/').next().map(str::to_owned)))
    } else if path.exists() {
        Err(Error::bad_file(
            path,
            "name a .gguf, .tar.gz or .mar file, or the folder that holds config.json and the weights",
        ))
    } else if let Some((id, tag)) = split_tag(model).filter(|(id, _)| id.contains('/') && is_hub_id(id)) {
        let file = tagged_file(id, revision, tag, settings)?;
        Ok((Box::new(Repo::open(id, revision, &file, settings.clone())?), Some(file)))
    } else if is_hub_id(id) && !(is_file && in_repo.is_none()) && stays_inside(first_file) {
        let repo = Repo::open(id, revision, first_file, settings.clone())?;
        Ok((Box::new(repo), in_repo.map(|(_, file)| file.to_owned())))
    } else {
        Err(Error::Missing(format!(
            "`{model}` is neither a folder, a file, s3://bucket/prefix nor a hub id such as `owner/name`"
        )))
    }
}
