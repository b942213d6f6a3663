//! The commands. Answers go to standard output; everything else goes to standard error.

mod answer;
pub mod batch;
pub mod bench;
pub mod cache;
mod chat;
pub mod compile;
mod container;
mod cuda;
pub mod decode;
pub mod deploy;
pub mod endpoints;
pub mod image;
mod json_flag;
mod loading;
pub mod local;
pub mod logs;
pub mod other_flags;
pub mod report;
mod retrieval;
pub mod run;
pub mod serve;
pub mod show;
mod signals;
mod table;
pub mod token;
pub mod trace;

use tailrace_aws::{Aws, PriceList};
use tailrace_deploy::Watcher;
use tailrace_fetch::{HubSettings, progress_bar};
use tailrace_open::log::note;

const WATCHER: Watcher = Watcher { note: |line| note(line), bar: |work, bytes| progress_bar(work, bytes, true) };

fn price_list(aws: &Aws) -> PriceList<'_> {
    PriceList::new(aws, &HubSettings::from_env().own_cache)
}

/// Of `[sagemaker://]ENDPOINT[/COMPONENT]`.
fn endpoint_and_component(text: &str) -> (&str, Option<&str>) {
    let path = text.strip_prefix("sagemaker://").unwrap_or(text).trim_end_matches('/');
    path.split_once('/').map_or((path, None), |(endpoint, component)| (endpoint, Some(component)))
}

/// Without the control characters with which another's text could command the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "")
}

pub fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // A load or a copy that is still under way is not worth waiting for.
    runtime.shutdown_background();
    result
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.trim().is_empty()).ok_or("expected a name, `=` and a value")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}
