//! `tailrace compile`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::BoolishValueParser;
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use serde_json::json;
use tailrace::Options;
use tailrace_open::flags::model_args::WeightArgs;

use super::json_flag::JsonFlag;
use super::note;

/// A log, which shows no progress bar, gets a line this often.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a checkpoint's folder, a .gguf, .tar.gz or .mar file, or s3://bucket/prefix
    model: String,

    /// The folder to write: new, empty, or a compiled model to replace
    #[arg(short, long, env = "TAILRACE_OUTPUT", value_name = "DIR")]
    output: PathBuf,

    /// How the model will be served. `self` adds a draft copy, and `lookup` or `off` leaves out any MTP head
    /// [default: auto]
    #[arg(long, env = "TAILRACE_SPECULATE", value_name = "MODE")]
    speculate: Option<String>,

    #[command(flatten)]
    json: JsonFlag,

    #[command(flatten)]
    compile_args: CompileArgs,
}

/// The flags of every command that compiles.
#[derive(clap::Args)]
pub struct CompileArgs {
    /// Calibrate int4 on text that the model writes, which takes minutes and lowers its error [default: on]
    #[arg(long, env = "TAILRACE_CALIBRATE", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    calibrate: Option<bool>,

    #[command(flatten)]
    weight_args: WeightArgs,
}

impl From<CompileArgs> for Options {
    fn from(CompileArgs { calibrate, weight_args }: CompileArgs) -> Self {
        let mut options = Self::from(weight_args);
        options.calibrate = calibrate;
        options
    }
}

pub fn main(Args { model, output, speculate, json, compile_args }: Args) -> Result<()> {
    let began = Instant::now();
    let mut options = Options::from(compile_args);
    options.speculate = speculate;
    let bytes = compile(&model, &output, &options)?;
    let (seconds, folder) = (began.elapsed().as_secs_f64(), output.to_string_lossy());
    json.print(
        json!({"folder": folder, "weight_bytes": bytes, "seconds": seconds}),
        format_args!("Compiled {model} into {folder}: {} in {seconds:.1} s", HumanBytes(bytes as u64)),
    )
}

/// Compiles, and shows its progress.
pub fn compile(model: &str, folder: &Path, options: &Options) -> Result<usize> {
    let style = ProgressStyle::with_template("Compiling {wide_bar} {percent}% {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let mut last_logged = Instant::now();
    let compiled = tailrace::compile(model, folder, options, |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        if bar.is_hidden() && last_logged.elapsed() >= LOG_INTERVAL {
            last_logged = Instant::now();
            note(format_args!("Compiled {}%; about {} to go", 100 * done / total.max(1), HumanDuration(bar.eta())));
        }
    });
    bar.finish_and_clear();
    Ok(compiled?)
}
