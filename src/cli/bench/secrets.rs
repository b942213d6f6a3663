//! The credentials that must never reach the results.

use anyhow::Result;
use tailrace::{Generate, Options};
use tailrace_bench::Plan;
use tailrace_client::Client;

/// Anything shorter would be struck out of ordinary text.
const SHORTEST_SECRET: usize = 6;

pub fn add_secrets(plan: &mut Plan, secrets: impl IntoIterator<Item = String>) {
    plan.secrets.extend(secrets.into_iter().filter(|secret| secret.len() >= SHORTEST_SECRET));
}

/// Returns the target as it may be shown, and adds what may not be to the plan's secrets.
pub fn without_secrets(plan: &mut Plan, target: &str, options: &Options) -> Result<String> {
    if !Client::is_remote(target) {
        return Ok(target.to_owned());
    }
    let (address, query) = target.split_once('?').unwrap_or((target, ""));
    let login = address.split('/').nth(2).and_then(|host| host.rsplit_once('@')).map(|(login, _)| login);
    let in_query = query.split('&').map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
    let in_url = login.and_then(|login| login.trim_end_matches(':').rsplit(':').next()).into_iter().chain(in_query);
    let is_secret = |name: &str| !["content-type", "accept"].contains(&name.to_lowercase().as_str());
    let in_headers = options
        .remote
        .headers
        .iter()
        .filter(|(name, _)| is_secret(name))
        .filter_map(|(_, value)| value.rsplit(' ').next());
    let of_aws = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].into_iter().flat_map(std::env::var);
    let all = in_url
        .chain(in_headers)
        .chain(options.remote.api_key.as_deref())
        .map(|secret| secret.trim().to_owned())
        .chain(of_aws);
    add_secrets(plan, all);
    Ok(Client::new(target, options.remote.clone())?.model().id.clone())
}
