//! Fetches, describes or traces a model without starting an engine, for `pull`, `show` and `trace`.

use anyhow::{Result, anyhow, bail};
use tailrace_arch::Meaning;
use tailrace_client::Client;
use tailrace_engine::ChatFeatures;
use tailrace_fetch::HubSettings;
use tailrace_model::{Model, StepTraces, Survey};
use tailrace_package::Package;

use crate::Options;
use crate::load::read_text_files;
use crate::placement::Device;

pub struct Description {
    pub purpose: Purpose,
    pub survey: Survey,
}

pub enum Purpose {
    /// Without the features, it has no chat template that works.
    Generate(Option<ChatFeatures>),
    Embed {
        dimensions: usize,
    },
    Rerank,
    Classify {
        labels: usize,
    },
}

fn open(model: &str, options: &Options, hub: &HubSettings) -> Result<(Model, Options)> {
    let package = Package::open(Some(model), &[], hub)?;
    if Client::is_remote(&package.model) {
        bail!(
            "that is a remote endpoint, whose model is not on this machine; name a hub id, a file, a folder or s3://"
        );
    }
    let options = options.clone().or_from(&package);
    Ok((Model::open(tailrace_fetch::open(&package.model, options.revision.as_deref(), hub)?)?, options))
}

/// Fetches all that running the model needs.
pub fn pull(model: &str, options: &Options) -> Result<()> {
    let hub = HubSettings::from_env();
    let (stored, options) = open(model, options, &hub)?;
    stored.text_files()?;
    stored.fetch()?;
    options.adapters.iter().try_for_each(|(_, place)| tailrace_fetch::adapter_folder(place, &hub).map(drop))?;
    Ok(())
}

/// Fetches the model's small files, and at most the headers of its weights.
pub fn describe(model: &str, options: &Options) -> Result<Description> {
    let device = Device::parse(options.device.as_deref()).map_err(|problem| anyhow!(problem))?;
    let (stored, options) = open(model, options, &HubSettings { skips_weights: true, ..HubSettings::from_env() })?;
    let purpose = match stored.pooler().map(|pooler| &pooler.meaning) {
        Some(Meaning::Embedding { size, .. }) => Purpose::Embed { dimensions: *size },
        Some(Meaning::Labels(classifier)) if classifier.labels.len() == 1 => Purpose::Rerank,
        Some(Meaning::Labels(classifier)) => Purpose::Classify { labels: classifier.labels.len() },
        None => {
            let text = read_text_files(stored.text_files()?, &options).map_err(|error| anyhow!(error))?;
            Purpose::Generate(text.chat_features())
        }
    };
    Ok(Description { purpose, survey: device.survey(&stored, &options.resolve()?.0)? })
}

/// Loads a model on the CPU, and traces two of its steps.
pub fn trace(model: &str, options: &Options, prompt_tokens: usize, rounds: usize) -> Result<StepTraces> {
    let (for_model, _) = options.resolve()?;
    let stored = Model::open(tailrace_fetch::open(model, options.revision.as_deref(), &HubSettings::from_env())?)?;
    Ok(tailrace_model::trace_steps(&mut *stored.load(&for_model)?, prompt_tokens, rounds)?)
}
