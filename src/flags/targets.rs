//! From what `serve` is told to the models that it serves.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use tailrace_client::Client;
use tailrace_fetch::{CONTAINER_MODEL, HubSettings};
use tailrace_local::MODEL_FOLDER_VARIABLE;
use tailrace_package::Package;
use tailrace_server::{Archive, Served};
use tailrace_wire::LmiFormat;

use super::note;
use crate::Options;

pub struct Target {
    name: Option<String>,
    /// A container may leave it to its variables.
    place: Option<String>,
    variables: Vec<(String, String)>,
    /// Under `tailrace local`, the one folder that the settings may name.
    bounds: Option<String>,
}

impl Target {
    /// With no `targets`, this is a container.
    pub fn all(targets: Vec<String>, names: Vec<String>) -> Result<Vec<Self>> {
        let mut all = if targets.is_empty() {
            vec![Self::of_container()]
        } else {
            targets.iter().map(|text| split_name(text)).map(|(name, place)| Self::new(name, place)).collect()
        };
        if !names.is_empty() && names.len() != all.len() {
            bail!(
                "there are {} of --name for {} models; give one for each, or write NAME=TARGET",
                names.len(),
                all.len()
            );
        }
        all.iter_mut().zip(names).for_each(|(target, name)| target.name = Some(name));
        Ok(all)
    }

    pub fn new(name: Option<&str>, place: &str) -> Self {
        Self { name: name.map(str::to_owned), place: Some(place.to_owned()), variables: Vec::new(), bounds: None }
    }

    fn of_container() -> Self {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let bounds = std::env::var(MODEL_FOLDER_VARIABLE).ok();
        let folder = bounds.clone().unwrap_or_else(|| CONTAINER_MODEL.to_owned());
        let is_mounted = Path::new(&folder).read_dir().is_ok_and(|mut files| files.next().is_some());
        let named = std::env::var("TAILRACE_MODEL").ok().filter(|model| !model.is_empty());
        // Tailrace's own variable wins over those of other servers.
        let variables = variables.filter(|(name, _)| named.is_none() || !name.ends_with("MODEL_ID")).collect();
        Self { name: None, place: named.or(is_mounted.then_some(folder)), variables, bounds }
    }

    pub fn open(self, options: &Options) -> Result<Served> {
        let package = Package::open(self.place.as_deref(), &self.variables, &HubSettings::from_env())?;
        package.notes.iter().for_each(note);
        if let (Some(bounds), Ok(model)) = (&self.bounds, fs::canonicalize(&package.model))
            && !model.starts_with(bounds)
        {
            bail!("the settings name {}, which is outside the model's artifacts", package.model);
        }
        let mut served = Served::new(crate::open_package(&package, options)?);
        let id = served.model.model().id.clone();

        served.note = note;
        served.is_named = self.name.is_some();
        let given = self.place.clone().filter(|_| !Client::is_remote(&id)).unwrap_or(id.clone());
        served.names = match self.name {
            Some(name) => vec![name],
            None if package.version.is_some() => [package.names, vec![short_name(&given).to_owned(), given]].concat(),
            None => [package.names, vec![id.clone(), short_name(&given).to_owned(), given]].concat(),
        };
        served.archive = package.version.zip(self.place).map(|(version, url)| Archive { url, version });
        served.response_timeout = package.response_timeout;
        let profile = &mut served.profile;
        let of_package = package.dialect.map(str::parse).transpose()?;
        profile.dialect = options.remote.dialect.filter(|_| !Client::is_remote(&id)).or(of_package).unwrap_or_default();
        (profile.new_tokens, profile.lmi_is_tgi_compatible) = (package.new_tokens, package.lmi_is_tgi_compatible);
        profile.lmi_format = package.lmi_format.map(|format| match format {
            "json" => LmiFormat::Json,
            "sse" => LmiFormat::ServerSentEvents,
            _ => LmiFormat::JsonLines,
        });
        Ok(served)
    }
}

/// Of `[NAME=]TARGET`.
pub fn split_name(text: &str) -> (Option<&str>, &str) {
    let named =
        text.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains("://") && !Path::new(text).exists());
    named.map_or((None, text), |(name, place)| (Some(name), place))
}

/// An endpoint's name and a path have no room for a slash.
fn short_name(target: &str) -> &str {
    let is_settings = |part: &&str| [".yaml", ".yml", ".properties"].iter().any(|ending| part.ends_with(ending));
    let last = target.rsplit('/').find(|part| !part.is_empty() && !is_settings(part)).unwrap_or(target);
    tailrace_fetch::stem_of_model_file(last).unwrap_or(last)
}
