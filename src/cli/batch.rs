//! `tailrace batch`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use serde_json::json;
use tailrace::{Generate, Options};
use tailrace_batch::{LineLimits, Offline, Tally};
use tailrace_client::Client;
use tailrace_open::flags::model_args::ModelArgs;
use tailrace_open::flags::remote_args::RemoteArgs;
use tailrace_open::flags::targets::{Target, deciding_settings};
use tailrace_server::{LineAnswerer, Server};

use super::json_flag::JsonFlag;
use super::{block_on, loading, note, printable, signals};

/// As for the body of a request with images.
pub const MAX_LINE_BYTES: usize = 48 << 20;
/// Each takes about 250 bytes of memory.
const MAX_LINES: usize = 20_000_000;
/// Without a terminal, progress is a line so often.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// The output has them all.
const SHOWN_FAILURES: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// A model or a remote endpoint, as for `run`
    target: String,

    /// A request on each line, as for OpenAI's Batch API: {"custom_id": "a", "url": "/v1/chat/completions", "body": {...}}
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,

    /// A result for each line. Lines that it has answers to are not asked again
    #[arg(short, long, env = "TAILRACE_OUTPUT", value_name = "OUT.jsonl")]
    output: PathBuf,

    #[command(flatten)]
    json: JsonFlag,

    #[command(flatten)]
    model_args: ModelArgs,

    #[command(flatten)]
    remote_args: RemoteArgs,
}

struct Progress {
    bar: ProgressBar,
    /// What the output held at the start.
    before: Tally,
    began: Instant,
    last_logged: Instant,
}

pub fn main(Args { target, input, output, json, model_args, remote_args }: Args) -> Result<()> {
    tailrace_model::keep_heap_lean();
    let options = remote_args.add_to(model_args.into());
    let (identity, limits) =
        (identity(&target, &options)?, LineLimits { max_lines: MAX_LINES, max_line_bytes: MAX_LINE_BYTES });
    let mut batch = Offline::open(&input, &output, &identity, limits)?;
    let (total, before) = (batch.num_lines(), batch.tally());
    if before.completed > 0 {
        note(format_args!("{} has answers to {} of the {total} lines", output.display(), before.completed));
    }

    let server = Server::new(tailrace_server::Options::default());
    if before.completed < total {
        server.set_models(vec![loading::open(Target::new(None, &target), &options)?])?;
    }
    let (answerer, mut progress) = (LineAnswerer::alone(server), Progress::new(total, before)?);
    let outcome = block_on(async {
        let interruption = signals::interruption()?;
        tokio::select! {
            outcome = batch.run(&answerer, |tally, failure| progress.show(tally, failure)) => Ok(outcome?),
            () = interruption => Err(anyhow!("interrupted")),
        }
    });
    progress.bar.finish_and_clear();
    let (tally, seconds) = (batch.tally(), progress.began.elapsed().as_secs_f64());
    if let Err(error) = outcome {
        bail!("{error}; {} of {total} lines are answered, and the same command goes on from there", tally.completed);
    }

    let [read, written] = progress.tokens(tally);
    json.print(
        json!({
            "lines": total, "completed": tally.completed, "failed": tally.failed, "resumed": before.completed,
            "prompt_tokens": read, "completion_tokens": written, "seconds": seconds,
        }),
        format_args!(
            "Answered {} of {total} lines into {}; this run read {read} tokens and wrote {written} in {seconds:.1} s",
            tally.completed,
            output.display()
        ),
    )?;
    if tally.failed > 0 {
        bail!("{} of the lines failed, as their `error` says; the same command tries only those again", tally.failed);
    }
    Ok(())
}

/// What decides the answers, so that a run is never resumed with another model. It holds no credentials, which may be
/// renewed meanwhile.
fn identity(target: &str, options: &Options) -> Result<String> {
    let place = match Client::is_remote(target) {
        true => Client::new(target, options.remote.clone())?.model().id.clone(),
        false => Path::new(target).canonicalize().map_or_else(|_| target.to_owned(), |path| path.display().to_string()),
    };
    Ok(json!([place, deciding_settings(options), options.adapters]).to_string())
}

impl Progress {
    fn new(total: usize, before: Tally) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} lines, {msg}, {eta} to go")?;
        let bar = ProgressBar::new(total as u64).with_style(style).with_position(before.lines() as u64);
        bar.reset_eta();
        Ok(Self { bar, before, began: Instant::now(), last_logged: Instant::now() })
    }

    /// Those that this run has read, and written.
    fn tokens(&self, tally: Tally) -> [u64; 2] {
        [tally.input_tokens - self.before.input_tokens, tally.output_tokens - self.before.output_tokens]
    }

    fn show(&mut self, tally: Tally, failure: Option<&str>) {
        if let Some(failure) = failure.filter(|_| tally.failed <= SHOWN_FAILURES) {
            self.bar.suspend(|| note(format_args!("warning: {}", printable(failure))));
        }
        let [read, written] = self.tokens(tally).map(|count| count as f64 / self.began.elapsed().as_secs_f64());
        let rates = format!("{read:.0} tokens/s in and {written:.0} out");
        self.bar.set_position(tally.lines() as u64);
        if self.bar.is_hidden() && self.last_logged.elapsed() >= LOG_INTERVAL {
            self.last_logged = Instant::now();
            let (total, left) = (self.bar.length().unwrap_or(0), HumanDuration(self.bar.eta()));
            note(format_args!("{} of {total} lines, at {rates}; about {left} to go", tally.lines()));
        }
        self.bar.set_message(rates);
    }
}
