//! From each MODEL and adapter to what its container will find in `/opt/ml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tailrace::Options;
use tailrace_arch::Meaning;
use tailrace_aws::split_s3_uri;
use tailrace_client::Client;
use tailrace_deploy::{Artifacts, Deployment, HostedModel, ModelData, ModelNames, is_tar_gz};
use tailrace_fetch::{HubSettings, stem_of_model_file};
use tailrace_gpu::Gpus;
use tailrace_model::{Model, Precision};
use tailrace_package::Package;
use tokio::task::block_in_place;

use super::args::Sources;
use super::verify::Role;
use super::workshop::Workshop;
use crate::cli::compile::compile;
use crate::cli::note;

/// What it prepares lasts as long as it does.
pub struct Preparer<'a> {
    deployment: &'a Deployment,
    options: Options,
    is_dry: bool,
    hub: HubSettings,
    workshop: Workshop,
}

impl<'a> Preparer<'a> {
    pub fn new(deployment: &'a Deployment, options: Options, is_dry: bool) -> Self {
        let hub = HubSettings::from_env();
        let workshop = Workshop::at(hub.own_cache.join("deploy").join(&deployment.order.name));
        Self { deployment, options, is_dry, hub, workshop }
    }

    /// Also returns what each model does, if it was read.
    pub async fn prepare(&mut self, sources: &[Sources]) -> Result<(Vec<HostedModel>, Vec<Option<Role>>)> {
        let mut prepared = Vec::new();
        for (names, sources) in self.deployment.order.models.iter().zip(sources) {
            let data = self.data_as_it_is(&sources.model).await?;
            prepared.push(block_in_place(|| match data {
                None => self.compiled(names, sources),
                Some(data) => {
                    let (environment, adapters) =
                        (self.deployment.order.environment.clone(), self.adapters(names, sources, None)?);
                    Ok((HostedModel { data, environment, generates: true, adapters }, None))
                }
            })?);
        }
        Ok(prepared.into_iter().unzip())
    }

    /// `None` if the model is to be compiled.
    async fn data_as_it_is(&self, model: &str) -> Result<Option<ModelData>> {
        if Client::is_remote(model) {
            bail!("{model} is an endpoint; name a hub id, a folder, a file or s3://bucket/prefix");
        }
        let is_ours = self.deployment.order.runs_tailrace();
        let Some(uri) = uri_in_s3(model) else {
            let scan = || Ok(ModelData::Local(Artifacts::scan(&self.on_this_machine(model)?)?));
            return (!is_ours).then(|| block_in_place(scan)).transpose();
        };
        if is_ours && self.is_dry {
            note(format_args!("A dry run does not read {model}, and takes it for a compiled model"));
        } else if is_ours && !is_compiled(self.deployment, &uri).await? {
            return Ok(None);
        } else if self.options.weights.as_deref().is_some_and(|weights| !weights.trim().eq_ignore_ascii_case("auto")) {
            bail!("{model} is compiled already; leave out --weights, or name its checkpoint");
        }
        Ok(Some(ModelData::InS3(uri)))
    }

    fn on_this_machine(&self, model: &str) -> Result<PathBuf> {
        match Path::new(model).exists() {
            true => Ok(model.into()),
            false => Ok(tailrace_fetch::open(model, self.options.revision.as_deref(), &self.hub)?.whole_folder()?),
        }
    }

    fn compiled(&mut self, names: &ModelNames, sources: &Sources) -> Result<(HostedModel, Option<Role>)> {
        let (order, mut options) = (&self.deployment.order, self.options.clone());
        let mut environment = order.environment.clone();
        let package = Package::open(Some(&sources.model), &Vec::from_iter(environment.clone()), &self.hub)?;
        package.notes.iter().for_each(note);
        if let Some((name, _)) = package.adapters.iter().find(|(_, place)| Path::new(place).exists()) {
            bail!(
                "the adapter `{name}` is on this machine, and settings are not uploaded; take it out of them and give it \
                with --adapter, or put it in S3 or on the hub"
            );
        }
        options.revision = options.revision.or(package.revision.clone());
        options.weights = options.weights.or(package.weights.map(str::to_owned));
        options.speculate = environment.get("TAILRACE_SPECULATE").cloned();
        let precision: Option<Precision> = options.weights.as_deref().map(str::parse).transpose()?;
        let model = Model::open(tailrace_fetch::open(&package.model, options.revision.as_deref(), &self.hub)?)?;
        let bytes_at = |precision| match order.is_on_gpus() {
            true => model.bytes_on::<Gpus>(Some(precision)),
            false => model.least_bytes(precision),
        };
        let smaller = [Precision::Int8, Precision::Int4].map(|it| (format!("use --weights {it}"), bytes_at(it) as u64));
        let gpu_bytes = order.is_on_gpus().then(|| model.expected_bytes_on::<Gpus>(precision)).transpose()?;
        let expected_bytes = gpu_bytes.map_or_else(|| model.expected_bytes(precision), Ok)?;
        order.check_fit(expected_bytes as u64, &smaller)?;
        carry_over(&package, precision, &mut environment);
        let adapters = self.adapters(names, sources, Some(&model))?;

        let folder = match model.compiled_folder() {
            Some(folder) => folder.to_owned(),
            None => {
                let folder = self.workshop.place(&names.name)?;
                note(format_args!("Compiling {}", package.model));
                let bytes = compile(&package.model, &folder, &options)?;
                order.check_fit(gpu_bytes.unwrap_or(bytes) as u64, &smaller)?;
                folder
            }
        };
        let (data, role) = (ModelData::Local(Artifacts::scan(&folder)?), role_of(&model));
        Ok((HostedModel { data, environment, generates: matches!(role, Role::Generator { .. }), adapters }, Some(role)))
    }

    /// Each is checked against `model`, if that was read, since a copy would take minutes to refuse it.
    fn adapters(&mut self, names: &ModelNames, sources: &Sources, model: Option<&Model>) -> Result<Vec<ModelData>> {
        let prepare = |(name, place): (&String, &String)| {
            if let Some(uri) = uri_in_s3(place).filter(|uri| is_tar_gz(uri)) {
                return Ok(ModelData::InS3(uri));
            }
            // Another container may take kinds of adapter that Tailrace refuses.
            let folder = match Path::new(place).join("adapter_config.json").exists() && model.is_none() {
                true => place.into(),
                false => tailrace_fetch::adapter_folder(place, &self.hub)?,
            };
            model.map_or(Ok(()), |model| model.check_adapter(&folder))?;
            Ok(ModelData::Local(Artifacts::pack_adapter(&folder, &self.workshop.place(&format!("{name}.tar.gz"))?)?))
        };
        names.adapters.iter().zip(&sources.adapters).map(prepare).collect()
    }
}

fn role_of(model: &Model) -> Role {
    match model.pooler().map(|pooler| &pooler.meaning) {
        None => Role::Generator { chats: model.text_files().is_ok_and(|files| files.chat_template.is_some()) },
        Some(Meaning::Embedding { .. }) => Role::Embedder,
        Some(Meaning::Labels(classifier)) if classifier.labels.len() == 1 => Role::Reranker,
        Some(Meaning::Labels(_)) => Role::Classifier,
    }
}

/// Settings files are no part of a compiled model, so their settings become variables.
fn carry_over(package: &Package, precision: Option<Precision>, environment: &mut BTreeMap<String, String>) {
    // The container would fetch that model, and not use the artifacts.
    environment.retain(|name, _| name != "OPTION_MODEL_ID");
    // The variables of other servers may ask for other weights than those that were compiled.
    let weights = precision.map(|precision| ("TAILRACE_WEIGHTS", precision.to_string()));
    for (name, value) in package.variables().into_iter().chain(weights) {
        environment.entry(name.to_owned()).or_insert(value);
    }
}

/// A prefix gets the slash that SageMaker wants.
fn uri_in_s3(model: &str) -> Option<String> {
    let (bucket, key) = split_s3_uri(model)?;
    let is_file = stem_of_model_file(key).is_some();
    let uri = format!("s3://{bucket}/{key}");
    Some(if is_file { uri } else { format!("{}/", uri.trim_end_matches('/')) })
}

async fn is_compiled(deployment: &Deployment, uri: &str) -> Result<bool> {
    let Some((_, prefix)) = split_s3_uri(uri).filter(|_| uri.ends_with('/')) else { return Ok(false) };
    Ok(deployment.files_at(uri).await?.iter().any(|(key, _)| key.strip_prefix(prefix) == Some("tailrace.json")))
}
