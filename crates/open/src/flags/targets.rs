//! From what `serve` is told to the models that it serves.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use tailrace_client::{Client, Dialect};
use tailrace_deploy::MODEL_NAME_VARIABLE;
use tailrace_fetch::{CONTAINER_MODEL, HubSettings};
use tailrace_local::MODEL_FOLDER_VARIABLE;
use tailrace_package::Package;
use tailrace_server::{Archive, Served};
use tailrace_wire::LmiFormat;

use super::{adapter, split_name};
use crate::Options;
use crate::log::note;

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

    /// Each target's own options, with those of the adapters that are for it.
    pub fn share_out(targets: &[Self], options: &Options) -> Result<Vec<Options>> {
        let mut shares = vec![Options { adapters: Vec::new(), ..options.clone() }; targets.len()];
        for (given, place) in &options.adapters {
            let (name, model) = adapter::split_model(given);
            let mut meant =
                (0..targets.len()).filter(|&index| model.is_none_or(|model| targets[index].is_called(model)));
            match (meant.next(), meant.next(), model) {
                (Some(index), None, _) => shares[index].adapters.push((name.to_owned(), place.clone())),
                (.., None) => {
                    bail!("there are several models; say whose the adapter is, as --adapter {name}@MODEL=PATH")
                }
                (.., Some(model)) => {
                    bail!("--adapter {given} needs one model called `{model}`; name it, as {model}=TARGET")
                }
            }
        }
        Ok(shares)
    }

    fn is_called(&self, model: &str) -> bool {
        match (&self.name, &self.place) {
            (Some(name), _) => name == model,
            (None, place) => place.as_ref().is_some_and(|place| place == model || short_name(place) == model),
        }
    }

    fn check_bounds(&self, package: &Package) -> Result<()> {
        let Some(bounds) = &self.bounds else { return Ok(()) };
        let mut places = package.adapters.iter().map(|(_, place)| place).chain([&package.model]);
        match places.find(|place| fs::canonicalize(place).is_ok_and(|real| !real.starts_with(bounds))) {
            Some(place) => bail!("the settings name {place}, which is outside the model's artifacts"),
            None => Ok(()),
        }
    }

    pub fn open(self, options: &Options) -> Result<Served> {
        let mut package = Package::open(self.place.as_deref(), &self.variables, &HubSettings::from_env())?;
        package.notes.iter().for_each(note);
        self.check_bounds(&package)?;
        // A flag adds to the settings' adapters, and replaces one of the same name.
        let mut options = options.clone();
        package.adapters.retain(|(name, _)| options.adapters.iter().all(|(given, _)| given != name));
        options.adapters.append(&mut package.adapters);
        let is_remote = Client::is_remote(&package.model);
        let remote_adapters = if is_remote { std::mem::take(&mut options.adapters) } else { Vec::new() };
        let mut served = Served::new(crate::open_package(&package, &options)?);
        served.remote_adapters = remote_adapters;
        served.settings = deciding_settings(&options);
        let id = served.model.model().id.clone();

        served.is_named = self.name.is_some();
        let given = self.place.clone().filter(|_| !Client::is_remote(&id)).unwrap_or(id.clone());
        served.names = match self.name {
            Some(name) => vec![name],
            None if package.version.is_some() => [package.names, vec![short_name(&given).to_owned(), given]].concat(),
            None => [package.names, vec![id.clone(), short_name(&given).to_owned(), given]].concat(),
        };
        let shown = self.variables.iter().find(|(name, value)| name == MODEL_NAME_VARIABLE && !value.is_empty());
        if let Some((_, name)) = shown.filter(|_| !served.is_named) {
            served.names.insert(0, name.clone());
        }
        served.archive = package.version.zip(self.place).map(|(version, url)| Archive { url, version });
        served.response_timeout = package.response_timeout;
        let profile = &mut served.profile;
        let of_package = package.dialect.map(str::parse).transpose()?;
        let told = match is_remote {
            // A remote endpoint's dialect is not the gateway's, but TEI's says that `inputs` are to be embedded.
            true => Client::dialect_of(&package.model, &options.remote).filter(|&dialect| dialect == Dialect::Tei),
            false => options.remote.dialect,
        };
        profile.dialect = told.or(of_package).unwrap_or_default();
        (profile.new_tokens, profile.lmi_is_tgi_compatible) = (package.new_tokens, package.lmi_is_tgi_compatible);
        profile.lmi_format = package.lmi_format.map(|format| match format {
            "json" => LmiFormat::Json,
            "sse" => LmiFormat::ServerSentEvents,
            _ => LmiFormat::JsonLines,
        });
        Ok(served)
    }
}

/// The flags that make a target another model.
pub fn deciding_settings(Options { revision, weights, remote, .. }: &Options) -> Vec<String> {
    let flags = [
        ("--revision", revision),
        ("--weights", weights),
        ("--remote-model", &remote.model),
        ("--variant", &remote.variant),
        ("--inference-component", &remote.inference_component),
    ];
    flags.into_iter().filter_map(|(flag, value)| Some(format!("{flag} {}", value.as_ref()?))).collect()
}

/// An endpoint's name and a path have no room for a slash.
fn short_name(target: &str) -> &str {
    let is_settings = |part: &&str| [".yaml", ".yml", ".properties"].iter().any(|ending| part.ends_with(ending));
    let last = target.rsplit('/').find(|part| !part.is_empty() && !is_settings(part)).unwrap_or(target);
    tailrace_fetch::stem_of_model_file(last).unwrap_or(last)
}
