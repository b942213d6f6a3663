//! What SageMaker can say of a target.

use std::sync::Arc;

use anyhow::{Result, bail};
use tailrace_aws::{Aws, Service};
use tailrace_bench::Watched;
use tailrace_bench::fmbench::Experiment;
use tailrace_deploy::Fleet;

/// The endpoint's name, if the target is one and `service` can be asked about it.
fn endpoint_of<'a>(target: &'a str, aws: &Aws, service: Service) -> Option<&'a str> {
    target.strip_prefix("sagemaker://").filter(|_| aws.is_beside_runtime(service))
}

pub fn watched(target: &str, variant: Option<String>, aws: &Arc<Aws>) -> Option<Watched> {
    let endpoint = endpoint_of(target, aws, Service::CLOUDWATCH)?;
    Some(Watched { aws: Arc::clone(aws), endpoint: endpoint.to_owned(), variant })
}

/// The instances that get the requests, if SageMaker says, and they are all alike.
pub async fn fleet_of(target: &str, variant: Option<&String>, aws: &Aws) -> Option<Fleet> {
    let name = endpoint_of(target, aws, Service::SAGEMAKER)?;
    let mut fleets = tailrace_deploy::describe(aws, name).await.ok()??.fleets;
    fleets.retain(|fleet| variant.is_none_or(|variant| *variant == fleet.variant));
    let (first, instances) = (fleets.first()?.clone(), fleets.iter().map(|fleet| fleet.instances).sum());
    fleets.iter().all(|fleet| fleet.instance_type == first.instance_type).then_some(Fleet { instances, ..first })
}

/// Where SageMaker cannot be asked, the warm-up finds out.
pub async fn check_endpoint(Experiment { about, model_id, image_uri, .. }: &Experiment, aws: &Aws) -> Result<()> {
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
    bail!(
        "`{}` needs the endpoint {endpoint}, which {} does not have; make it with: \
        tailrace deploy {model} --name {endpoint} --instance-type {instance_type} --instances {} --role ARN{}",
        about.name,
        aws.region(),
        about.instances,
        image.unwrap_or_default()
    )
}
