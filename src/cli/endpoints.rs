//! `tailrace endpoints` and `tailrace delete`.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tailrace::flags::aws_args::AwsArgs;
use tailrace_aws::PRICES_AS_OF;
use tailrace_deploy::{Fleet, Listed, command_line};

use super::WATCHER;
use super::json_flag::JsonFlag;
use super::signals::interruption;
use super::table::table;

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// The endpoint
    name: String,

    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,
}

pub async fn list(ListArgs { aws_args, json }: ListArgs) -> Result<()> {
    let aws = aws_args.connect().await?;
    let endpoints = tailrace_deploy::list(&aws).await?;
    let text = match &endpoints[..] {
        [] => format!("There are no endpoints in {}", aws.region()),
        _ => {
            let rows = table(&["Name", "Status", "Instances", "$ an hour"], 3, endpoints.iter().map(row));
            let total: f64 = endpoints.iter().filter_map(Listed::hourly_cost).fold(0.0, |sum, cost| sum + cost);
            let unknown = endpoints.iter().filter(|endpoint| endpoint.hourly_cost().is_none()).count();
            let rest = if unknown == 0 { String::new() } else { format!(", and {unknown} of unknown cost") };
            format!("{rows}\n${total:.3} an hour in {}{rest} ({PRICES_AS_OF})", aws.region())
        }
    };
    json.print(endpoints.iter().map(to_json).collect(), text)
}

fn row(endpoint: &Listed) -> Vec<String> {
    let fleet =
        |fleet: &Fleet| format!("{} x {}", fleet.instances, fleet.instance_type.as_deref().unwrap_or("unknown"));
    let cost = endpoint.hourly_cost().map_or("unknown".to_owned(), |cost| format!("{cost:.3}"));
    vec![
        endpoint.name.clone(),
        endpoint.status.clone(),
        Vec::from_iter(endpoint.fleets.iter().map(fleet)).join(" + "),
        cost,
    ]
}

fn to_json(endpoint: &Listed) -> Value {
    let variant =
        |it: &Fleet| json!({"name": it.variant, "instance_type": it.instance_type, "instances": it.instances});
    json!({
        "name": endpoint.name,
        "status": endpoint.status,
        "failure_reason": endpoint.failure_reason,
        "variants": Vec::from_iter(endpoint.fleets.iter().map(variant)),
        "hourly_cost": endpoint.hourly_cost(),
    })
}

pub async fn delete(DeleteArgs { name, aws_args, json }: DeleteArgs) -> Result<()> {
    let name = name.strip_prefix("sagemaker://").unwrap_or(&name);
    let (aws, interrupted) = (aws_args.connect().await?, interruption()?);
    // An endpoint that is changing cannot be deleted yet, and the wait can take many minutes.
    let removed = tokio::select! {
        removed = tailrace_deploy::delete(&aws, name, WATCHER) => removed?,
        () = interrupted => {
            let again = command_line(&aws, &format!("delete {name}"));
            bail!("interrupted. The endpoint may still exist, and bill: run `{again}` again")
        }
    };
    let listed =
        |all: &[(&str, String)]| Vec::from_iter(all.iter().map(|(kind, name)| json!({"kind": kind, "name": name})));
    let deleted = removed.deleted.iter().map(|(kind, name)| format!("Deleted the {kind} {name}"));
    let kept =
        removed.kept.iter().map(|(kind, name)| format!("Kept the {kind} {name}, which another endpoint may use"));
    json.print(
        json!({"deleted": listed(&removed.deleted), "kept": listed(&removed.kept)}),
        Vec::from_iter(deleted.chain(kept)).join("\n"),
    )
}
