//! What SageMaker can say of a target.

use std::sync::Arc;

use anyhow::{Result, bail};
use tailrace::RemoteOptions;
use tailrace_aws::{Aws, Service};
use tailrace_bench::Watched;
use tailrace_bench::fmbench::Experiment;

use super::hardware::Hardware;

/// The endpoint's name, if the target is one and `service` can be asked about it.
fn endpoint_of<'a>(target: &'a str, aws: &Aws, service: Service) -> Option<&'a str> {
    target.strip_prefix("sagemaker://").filter(|_| aws.is_beside_runtime(service))
}

pub fn watched(target: &str, variant: Option<String>, aws: &Arc<Aws>) -> Option<Watched> {
    let endpoint = endpoint_of(target, aws, Service::CLOUDWATCH)?;
    Some(Watched { aws: Arc::clone(aws), endpoint: endpoint.to_owned(), variant })
}

/// The instances that get a remote target's requests.
pub async fn hardware_of(target: &str, remote: &RemoteOptions, aws: &Aws) -> Hardware {
    let Some(name) = target.strip_prefix("sagemaker://") else { return Hardware::Unknown };
    if !aws.is_real() {
        return Hardware::StandIn;
    }
    let Ok(Some(endpoint)) = tailrace_deploy::describe(aws, name).await else { return Hardware::Unknown };
    let mut fleets = endpoint.fleets;
    fleets.retain(|fleet| remote.variant.as_ref().is_none_or(|variant| *variant == fleet.variant));
    let Some(first) = fleets.first() else { return Hardware::Unknown };
    match first.instance_type.clone().filter(|_| fleets.iter().all(|it| it.instance_type == first.instance_type)) {
        None => Hardware::NoOneType,
        Some(instance_type) if remote.inference_component.is_some() => Hardware::Shared { instance_type },
        Some(instance_type) => {
            let instances: u64 = fleets.iter().map(|fleet| fleet.instances).sum();
            Hardware::Fleet { instance_type, instances: instances.max(1) }
        }
    }
}

/// Where SageMaker cannot be asked, the warm-up finds out.
pub async fn check_endpoint(experiment: &Experiment, role_arn: Option<&str>, aws: &Aws) -> Result<()> {
    let Experiment { about, model_id, image_uri, .. } = experiment;
    let Some(endpoint) = endpoint_of(&about.target, aws, Service::SAGEMAKER) else { return Ok(()) };
    if !matches!(tailrace_deploy::describe(aws, endpoint).await, Ok(None)) {
        return Ok(());
    }
    // It is there to be pasted into a shell.
    let word = |text: &str| match text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    };
    let (model, instance_type) =
        (word(model_id.as_deref().unwrap_or("MODEL")), word(about.instance_type.as_deref().unwrap_or("TYPE")));
    let image =
        image_uri.as_deref().filter(|uri| uri.contains(".dkr.ecr.")).map(|uri| format!(" --image {}", word(uri)));
    // The config may name another region than the shell's, and an endpoint there would cost money unseen.
    let (region, role) = (aws.region(), role_arn.map(|arn| format!(" --role-arn {}", word(arn))));
    bail!(
        "`{}` needs the endpoint {endpoint}, which {region} does not have; make it with: \
        tailrace deploy {model} --name {endpoint} --instance-type {instance_type} --instances {} --role ARN{} \
        --region {region}{}",
        about.name,
        about.instances,
        image.unwrap_or_default(),
        role.unwrap_or_default()
    )
}
