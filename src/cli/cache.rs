//! `tailrace pull`, `list` and `rm`.

use std::path::Path;

use anyhow::Result;
use chrono::{DateTime, Local, SecondsFormat, Utc};
use clap::builder::BoolishValueParser;
use indicatif::HumanBytes;
use serde_json::{Value, json};
use tailrace::Options;
use tailrace_checkpoint::has_ending;
use tailrace_fetch::HubSettings;
use tailrace_fetch::inventory::{self, Cached};

use super::json_flag::JsonFlag;
use super::table::table;
use super::{note, printable};

/// Each kind of weights, by the ending of its files.
const FORMATS: [(&str, &str); 4] =
    [(".safetensors", "safetensors"), (".bin", "PyTorch"), (".onnx", "ONNX"), (".tar.gz", "archive")];

#[derive(clap::Args)]
pub struct PullArgs {
    /// A hub id, such as HuggingFaceTB/SmolLM2-360M-Instruct or owner/name:Q4_K_M, or s3://bucket/prefix
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    /// Branch, tag or commit of a hub model [default: main]
    #[arg(long, env = "TAILRACE_REVISION")]
    revision: Option<String>,

    #[command(flatten)]
    json: JsonFlag,
}

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    json: JsonFlag,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// A name that `tailrace list` shows, or one GGUF file of a repository, as owner/name:Q4_K_M
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    /// Only say what would be removed
    #[arg(long, env = "TAILRACE_DRY_RUN", value_parser = BoolishValueParser::new())]
    dry_run: bool,

    #[command(flatten)]
    json: JsonFlag,
}

fn to_json(cached: &Cached) -> Value {
    let files = cached.files.iter().map(|file| json!({"name": file.name, "bytes": file.bytes}));
    json!({
        "model": cached.name,
        "folder": cached.folder.to_string_lossy(),
        "bytes": cached.bytes,
        "modified": cached.modified.map(|time| DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Secs, true)),
        "files": Vec::from_iter(files),
    })
}

pub fn pull(PullArgs { models, revision, json }: PullArgs) -> Result<()> {
    let mut options = Options::default();
    options.revision = revision;
    let (mut objects, mut lines) = (Vec::new(), Vec::new());
    for model in models {
        tailrace_open::inspect::pull(&model, &options)?;
        let (object, line) = match inventory::find(&model, &HubSettings::from_env()) {
            Ok(cached) => {
                (to_json(&cached), format!("{model} takes {} in {}", HumanBytes(cached.bytes), cached.folder.display()))
            }
            Err(_) => (json!({"model": model}), format!("{model} is on this machine already")),
        };
        objects.push(object);
        lines.push(line);
    }
    json.print(objects.into(), lines.join("\n"))
}

/// A GGUF repository may have several models, so each of its files is named.
fn weights_of(cached: &Cached) -> String {
    let names = || cached.files.iter().map(|file| file.name.as_str());
    let formats = FORMATS.into_iter().filter(|(ending, _)| names().any(|name| has_ending(name, ending)));
    let ggufs =
        names().filter(|name| has_ending(name, ".gguf")).filter_map(|name| Path::new(name).file_name()?.to_str());
    let all = Vec::from_iter(formats.map(|(_, format)| format).chain(ggufs));
    if all.is_empty() { "none".to_owned() } else { all.join(", ") }
}

pub fn list(ListArgs { json }: ListArgs) -> Result<()> {
    let all = inventory::list(&HubSettings::from_env());
    let row = |cached: &Cached| {
        let day = cached.modified.map(|time| DateTime::<Local>::from(time).format("%Y-%m-%d").to_string());
        vec![cached.name.clone(), weights_of(cached), day.unwrap_or_default(), HumanBytes(cached.bytes).to_string()]
    };
    let text = match all.is_empty() {
        true => "The cache has no models; `tailrace pull MODEL` fetches one".to_owned(),
        false => {
            let total = HumanBytes(all.iter().map(|cached| cached.bytes).sum());
            format!("{}\n{total} in all", table(&["MODEL", "WEIGHTS", "FETCHED", "SIZE"], 3, all.iter().map(row)))
        }
    };
    json.print(all.iter().map(to_json).collect(), printable(&text))
}

/// Every name is checked before anything is removed.
pub fn remove(RemoveArgs { models, dry_run, json }: RemoveArgs) -> Result<()> {
    let settings = HubSettings::from_env();
    models.iter().try_for_each(|model| inventory::find(model, &settings).map(drop))?;
    let (mut objects, mut lines) = (Vec::new(), Vec::new());
    // One name may have taken what another means.
    let outcome = models.iter().filter_map(|model| inventory::find(model, &settings).ok()).try_for_each(|cached| {
        let (object, text, is_shared) = (to_json(&cached), account_of(&cached, dry_run), cached.is_shared);
        if !dry_run {
            cached.remove()?;
        }
        objects.push(object);
        lines.push((text, is_shared));
        Ok::<_, tailrace_checkpoint::Error>(())
    });
    if !lines.is_empty() {
        json.print(objects.into(), printable(&Vec::from_iter(lines.iter().map(|(text, _)| text.as_str())).join("\n")))?;
    }
    if lines.iter().any(|&(_, is_shared)| is_shared) {
        note("That cache is shared: transformers, vLLM and others will fetch these files again when they need them.");
    }
    Ok(outcome?)
}

fn account_of(cached: &Cached, is_dry_run: bool) -> String {
    let verb = if is_dry_run { "Would free" } else { "Freed" };
    let files = cached.files.iter().map(|file| format!("\n{:>12}  {}", HumanBytes(file.bytes).to_string(), file.name));
    format!(
        "{verb} {} of {} in {}:{}",
        HumanBytes(cached.bytes),
        cached.name,
        cached.folder.display(),
        String::from_iter(files)
    )
}
