//! `tailrace show`.

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};
use tailrace::Options;
use tailrace_engine::ToolSupport;
use tailrace_model::{Footprint, Survey};
use tailrace_open::flags::model_args::ModelArgs;
use tailrace_open::inspect::{self, Description, Purpose};

use super::json_flag::JsonFlag;
use super::table::table;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a folder, a .gguf, .tar.gz or .mar file, or s3://bucket/prefix
    model: String,

    #[command(flatten)]
    json: JsonFlag,

    #[command(flatten)]
    model_args: ModelArgs,
}

pub fn main(Args { model, json, model_args }: Args) -> Result<()> {
    let description = inspect::describe(&model, &Options::from(model_args))?;
    let text = format!("{model}\n{}\n\n{}", facts(&description), memory(&description.survey));
    json.print(to_json(&model, &description), text)
}

fn to_json(model: &str, Description { purpose, survey }: &Description) -> Value {
    let footprint = |it: &Footprint| {
        let by_context =
            survey.contexts.iter().zip(&it.needed_bytes).map(|(tokens, bytes)| (tokens.to_string(), *bytes));
        json!({
            "weights": it.precision.to_string(),
            "weight_bytes": it.weight_bytes,
            "bytes_by_context": Value::from_iter(by_context),
            "fitting_context": it.fitting_context,
        })
    };
    let (task, chat) = match purpose {
        Purpose::Generate(chat) => ("generate", *chat),
        Purpose::Embed { .. } => ("embed", None),
        Purpose::Rerank => ("rerank", None),
        Purpose::Classify { .. } => ("classify", None),
    };
    json!({
        "model": model,
        "task": task,
        "parameters": survey.parameters,
        "context": survey.contexts.last(),
        "chat": chat.is_some(),
        "tools": chat.and_then(|chat| match chat.tools {
            ToolSupport::Native => Some("native"),
            ToolSupport::Taught => Some("taught"),
            ToolSupport::Unsupported => None,
        }),
        "reasoning": chat.is_some_and(|chat| chat.reasons),
        "images": survey.reads_images,
        "device": if survey.is_on_gpu { "cuda" } else { "cpu" },
        "free_bytes": survey.free_bytes,
        "memory": Vec::from_iter(survey.footprints.iter().map(footprint)),
    })
}

fn facts(Description { purpose, survey }: &Description) -> String {
    let yes_or_no = |has: bool| if has { "yes" } else { "no" }.to_owned();
    let task = match purpose {
        Purpose::Generate(Some(_)) => "chats and continues text".to_owned(),
        Purpose::Generate(None) => "continues text; it has no chat template that works".to_owned(),
        Purpose::Embed { dimensions } => format!("embeds, in {dimensions} dimensions"),
        Purpose::Rerank => "reranks".to_owned(),
        Purpose::Classify { labels } => format!("classifies, into {labels} labels"),
    };
    let parameters = match survey.parameters as f64 {
        count @ 1e9.. => format!("{:.1} billion", count / 1e9),
        count => format!("{:.1} million", count / 1e6),
    };
    let context = HumanCount(survey.contexts.last().map_or(0, |&tokens| tokens as u64));
    let mut facts = vec![("Task", task), ("Parameters", parameters), ("Context", format!("{context} tokens"))];
    if let Purpose::Generate(Some(chat)) = purpose {
        let tools = match chat.tools {
            ToolSupport::Native => "yes",
            ToolSupport::Taught => "only as Tailrace teaches them, by a system prompt and a grammar",
            ToolSupport::Unsupported => "no, since its calls cannot be read back",
        };
        facts.extend([
            ("Tools", tools.to_owned()),
            ("Reasoning", yes_or_no(chat.reasons)),
            ("Images", yes_or_no(survey.reads_images)),
        ]);
    }
    Vec::from_iter(facts.iter().map(|(name, value)| format!("  {name:<12}{value}"))).join("\n")
}

fn memory(survey: &Survey) -> String {
    let size = |bytes: usize| HumanBytes(bytes as u64).to_string();
    let of_contexts = survey.contexts.iter().map(|&tokens| format!("{} TOKENS", HumanCount(tokens as u64)));
    let headings = Vec::from_iter(
        ["--weights", "WEIGHTS"].map(str::to_owned).into_iter().chain(of_contexts).chain(["FITS HERE".to_owned()]),
    );
    let row = |it: &Footprint| {
        let fit = match it.fitting_context {
            None => "no".to_owned(),
            Some(tokens) if Some(&tokens) == survey.contexts.last() => "yes".to_owned(),
            Some(tokens) => format!("up to {} tokens", HumanCount(tokens as u64)),
        };
        let sizes = [it.weight_bytes].into_iter().chain(it.needed_bytes.iter().copied()).map(size);
        [it.precision.to_string()].into_iter().chain(sizes).chain([fit]).collect()
    };
    let device = if survey.is_on_gpu { "The GPUs have" } else { "This machine has" };
    let free = survey.free_bytes.map(|free| format!(" {device} {} free.", size(free))).unwrap_or_default();
    let table = table(&Vec::from_iter(headings.iter().map(String::as_str)), 1, survey.footprints.iter().map(row));
    format!("Memory in all, with one sequence of each length. The first row is the default.{free}\n{table}")
}
