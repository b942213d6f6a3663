//! Deletes an endpoint, and the configs and models that nothing uses any more.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tailrace_aws::Aws;

use crate::call::Request;
use crate::endpoint::{Endpoint, look_up, names, variants};
use crate::order::check_name;
use crate::plan::{family_of, was_made_for};
use crate::rollout::Poll;
use crate::scaling::{Scaled, deregister};
use crate::{Error, Watcher, command_line};

#[derive(Debug, Default)]
pub struct Removed {
    /// Each one's kind and name.
    pub deleted: Vec<(&'static str, String)>,
    /// Another endpoint uses these.
    pub kept: Vec<(&'static str, String)>,
}

#[derive(Default)]
struct Resources {
    configs: BTreeSet<String>,
    models: BTreeSet<String>,
}

impl Resources {
    async fn made_for(aws: &Aws, endpoint: &str) -> Result<Self, Error> {
        let list = async |kind| {
            let names = names(aws, kind, json!({"NameContains": family_of(endpoint)})).await?;
            Ok::<_, Error>(names.into_iter().filter(|name| was_made_for(endpoint, name)).collect())
        };
        Ok(Self { configs: list("EndpointConfig").await?, models: list("Model").await? })
    }

    /// With its models. Returns it, if it exists.
    async fn add_config(&mut self, aws: &Aws, name: &str) -> Result<Option<Value>, Error> {
        let config = look_up(aws, "EndpointConfig", name).await?;
        if let Some(config) = &config {
            self.configs.insert(name.to_owned());
            self.models.extend(variants(config).filter_map(|variant| Some(variant["ModelName"].as_str()?.to_owned())));
        }
        Ok(config)
    }

    async fn add_components(&mut self, aws: &Aws, endpoint: &str) -> Result<(), Error> {
        for name in names(aws, "InferenceComponent", json!({"EndpointNameEquals": endpoint})).await? {
            let component = look_up(aws, "InferenceComponent", &name).await?.unwrap_or_default();
            self.models.extend(component["Specification"]["ModelName"].as_str().map(str::to_owned));
        }
        Ok(())
    }

    /// Deletes those that no endpoint uses. A config goes last, because a second run finds the models by it.
    async fn delete_unused(self, aws: &Aws, endpoint: &str, removed: &mut Removed) -> Result<(), Error> {
        let (mut used, mut knows_all_models) = (Self::default(), true);
        for other in Endpoint::all(aws).await? {
            for name in other.configs() {
                match used.add_config(aws, name).await? {
                    Some(config) if variants(&config).any(|variant| variant["ModelName"].is_null()) => {
                        used.add_components(aws, other.name()).await?;
                    }
                    Some(_) => {}
                    None => knows_all_models = false,
                }
            }
        }
        let kinds =
            [("Model", "model", self.models, used.models), ("EndpointConfig", "config", self.configs, used.configs)];
        for (kind, word, names, used) in kinds {
            for name in names {
                let may_be_used = kind == "Model" && !knows_all_models && !was_made_for(endpoint, &name);
                if may_be_used || used.iter().any(|used| used.eq_ignore_ascii_case(&name)) {
                    removed.kept.push((word, name));
                } else if delete_one(aws, kind, &name).await? {
                    removed.deleted.push((word, name));
                }
            }
        }
        Ok(())
    }
}

/// Says whether it was there.
async fn delete_one(aws: &Aws, kind: &str, name: &str) -> Result<bool, tailrace_aws::Error> {
    let operation = match kind {
        "Model" => "DeleteModel",
        "EndpointConfig" => "DeleteEndpointConfig",
        _ => "DeleteEndpoint",
    };
    match Request::sagemaker(operation, json!({format!("{kind}Name"): name})).send(aws).await {
        Err(error) if error.says("Could not find") => Ok(false),
        deleted => deleted.map(|_| true),
    }
}

/// Deletes what earlier deployments of an endpoint have left.
pub(crate) async fn sweep(aws: &Aws, endpoint: &str) -> Result<(), Error> {
    let (mut made, mut current) = (Resources::made_for(aws, endpoint).await?, Resources::default());
    if let Some(running) = Endpoint::describe(aws, endpoint).await? {
        current.add_config(aws, running.config()).await?;
    }
    (made.configs, made.models) = (&made.configs - &current.configs, &made.models - &current.models);
    if made.configs.is_empty() && made.models.is_empty() {
        return Ok(());
    }
    made.delete_unused(aws, endpoint, &mut Removed::default()).await
}

/// The endpoint goes first, since it is what bills.
pub async fn delete(aws: &Aws, name: &str, watcher: Watcher) -> Result<Removed, Error> {
    check_name("an endpoint's name", name)?;
    let (mut poll, mut removed, mut configs) = (Poll::new(aws, name, watcher), Removed::default(), BTreeSet::new());
    while let Some(endpoint) = poll.next().await? {
        if !endpoint.is_changing() {
            // SageMaker does this too, if the caller may.
            for variant in endpoint.variant_names() {
                if let Ok(Some(_)) = Scaled::find(aws, name, variant).await {
                    _ = deregister(aws, name, variant).await;
                }
            }
            match delete_one(aws, "Endpoint", name).await {
                Err(error) if !error.says("in-progress") => {
                    return Err(Error::Failed(format!("`{name}` is not deleted, and goes on billing: {error}")));
                }
                _ => removed.deleted = vec![("endpoint", name.to_owned())],
            }
        }
        configs.extend(endpoint.configs().map(str::to_owned));
    }
    let had_endpoint = !configs.is_empty();
    let mut own = Resources::made_for(aws, name).await?;
    // The SageMaker SDK names a config after its endpoint.
    for config in configs.iter().map(String::as_str).chain((!had_endpoint).then_some(name)) {
        own.add_config(aws, config).await?;
    }
    if !had_endpoint && own.configs.is_empty() && own.models.is_empty() {
        let (region, list) = (aws.region(), command_line(aws, "endpoints"));
        return Err(Error::Refused(format!("there is no endpoint `{name}` in {region}; `{list}` lists them")));
    }
    own.delete_unused(aws, name, &mut removed).await.map(|()| removed)
}
