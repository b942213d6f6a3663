//! `tailrace compile`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;

use super::model_args::WeightArgs;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a checkpoint's folder, a .gguf or .tar.gz file, or s3://bucket/prefix
    model: String,

    /// The folder to write: new, empty, or a compiled model to replace
    #[arg(short, long, env = "TAILRACE_OUTPUT", value_name = "DIR")]
    output: PathBuf,

    /// Print the result as one JSON object
    #[arg(long, env = "TAILRACE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    weight_args: WeightArgs,
}

pub fn main(Args { model, output, json, weight_args }: Args) -> Result<()> {
    let style = ProgressStyle::with_template("Packing {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let (began, bar) = (Instant::now(), ProgressBar::no_length().with_style(style));
    let compiled = tailrace::compile(&model, &output, &weight_args.into(), |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let (bytes, seconds, folder) = (compiled?, began.elapsed().as_secs_f64(), output.to_string_lossy());
    if json {
        writeln!(io::stdout(), "{}", json!({"folder": folder, "weight_bytes": bytes, "seconds": seconds}))?;
    } else {
        writeln!(io::stdout(), "Compiled {model} into {folder}: {} in {seconds:.1} s", HumanBytes(bytes as u64))?;
    }
    Ok(())
}
