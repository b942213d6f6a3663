//! The credentials that must never reach the results.

use anyhow::Result;
use tailrace::{Generate, Options};
use tailrace_bench::Plan;
use tailrace_client::Client;

/// Returns the target as it may be shown, and has the plan strike its credentials out of what it stores.
///
/// The client does so itself for errors. An answer, which comes in pieces, is filtered once it is whole.
pub fn without_secrets(plan: &mut Plan, target: &str, options: &Options) -> Result<String> {
    if !Client::is_remote(target) {
        return Ok(target.to_owned());
    }
    let mut remote = options.remote.clone();
    if !target.to_lowercase().starts_with("http") {
        remote.secrets.extend(std::env::var("AWS_SESSION_TOKEN"));
    }
    let client = Client::new(target, remote)?;
    let secrets = client.secrets();
    plan.secret_filters.push(Box::new(move |text| secrets.hide(text).into_owned()));
    Ok(client.model().id.clone())
}
