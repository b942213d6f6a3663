//! `tailrace endpoints` and `tailrace delete`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tailrace_deploy::{Fleet, Listed, ListedComponent, command_line};
use tailrace_open::flags::aws_args::AwsArgs;

use super::json_flag::JsonFlag;
use super::signals::interruption;
use super::table::table;
use super::{WATCHER, endpoint_and_component, price_list};

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// The endpoint, or ENDPOINT/COMPONENT for one model or adapter of it
    name: String,

    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,
}

pub async fn list(ListArgs { aws_args, json }: ListArgs) -> Result<()> {
    let aws = aws_args.connect().await?;
    let endpoints = tailrace_deploy::list(&aws).await?;
    let fleets = endpoints.iter().flat_map(|endpoint| &endpoint.fleets);
    let (price_list, mut prices) = (price_list(&aws), BTreeMap::new());
    for instance_type in BTreeSet::from_iter(fleets.filter_map(|fleet| fleet.instance_type.as_deref())) {
        prices.extend(price_list.current(instance_type).await.map(|price| (instance_type, price)));
    }
    let costs = Vec::from_iter(endpoints.iter().map(|it| it.hourly_cost(|name| Some(prices.get(name)?.hourly))));
    let text = match &endpoints[..] {
        [] => format!("There are no endpoints in {}", aws.region()),
        _ => {
            let rows = endpoints.iter().zip(&costs).flat_map(|(endpoint, &cost)| rows(endpoint, cost));
            let table = table(&["Name", "Status", "Instances", "$ an hour"], 3, rows);
            let total = costs.iter().flatten().fold(0.0, |sum, cost| sum + cost);
            let unknown = costs.iter().filter(|cost| cost.is_none()).count();
            let rest = if unknown == 0 { String::new() } else { format!(", and {unknown} of unknown cost") };
            let sources = BTreeSet::from_iter(prices.values().map(|price| format!(" ({})", price.source)));
            format!("{table}\n${total:.3} an hour in {}{rest}{}", aws.region(), String::from_iter(sources))
        }
    };
    json.print(endpoints.iter().zip(costs).map(|(endpoint, cost)| to_json(endpoint, cost)).collect(), text)
}

/// The endpoint's own, and one for each of its components.
fn rows(endpoint: &Listed, cost: Option<f64>) -> Vec<Vec<String>> {
    let fleet =
        |fleet: &Fleet| format!("{} x {}", fleet.instances, fleet.instance_type.as_deref().unwrap_or("unknown"));
    let kind = if endpoint.is_async { ", asynchronous" } else { "" };
    let own = vec![
        endpoint.name.clone(),
        endpoint.status.clone(),
        Vec::from_iter(endpoint.fleets.iter().map(fleet)).join(" + ") + kind,
        cost.map_or("unknown".to_owned(), |cost| format!("{cost:.3}")),
    ];
    let component = |ListedComponent { name, status, base, copies }: &ListedComponent| {
        let place = match (base, copies.unwrap_or_default()) {
            (Some(base), _) => format!("an adapter of {base}"),
            (None, 1) => "1 copy".to_owned(),
            (None, copies) => format!("{copies} copies"),
        };
        vec![format!("{}/{name}", endpoint.name), status.clone(), place, String::new()]
    };
    [own].into_iter().chain(endpoint.components.iter().map(component)).collect()
}

fn to_json(endpoint: &Listed, cost: Option<f64>) -> Value {
    let variant =
        |it: &Fleet| json!({"name": it.variant, "instance_type": it.instance_type, "instances": it.instances});
    let component =
        |it: &ListedComponent| json!({"name": it.name, "status": it.status, "base": it.base, "copies": it.copies});
    json!({
        "name": endpoint.name,
        "status": endpoint.status,
        "failure_reason": endpoint.failure_reason,
        "is_async": endpoint.is_async,
        "variants": Vec::from_iter(endpoint.fleets.iter().map(variant)),
        "components": Vec::from_iter(endpoint.components.iter().map(component)),
        "hourly_cost": cost,
    })
}

pub async fn delete(DeleteArgs { name, aws_args, json }: DeleteArgs) -> Result<()> {
    let (endpoint, component) = endpoint_and_component(&name);
    let (aws, interrupted) = (aws_args.connect().await?, interruption()?);
    let removal = async {
        match component {
            Some(component) => tailrace_deploy::delete_component(&aws, endpoint, component, WATCHER).await,
            None => tailrace_deploy::delete(&aws, endpoint, WATCHER).await,
        }
    };
    // An endpoint that is changing cannot be deleted yet, and the wait can take many minutes.
    let removed = tokio::select! {
        removed = removal => removed?,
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
    let rest = component.map(|_| {
        let end = command_line(&aws, &format!("delete {endpoint}"));
        format!("`{endpoint}` stays, and bills for any instances that it has; `{end}` ends that")
    });
    json.print(
        json!({"deleted": listed(&removed.deleted), "kept": listed(&removed.kept)}),
        Vec::from_iter(deleted.chain(kept).chain(rest)).join("\n"),
    )
}
