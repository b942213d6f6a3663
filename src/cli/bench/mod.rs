//! `tailrace bench`.

mod config;
mod hardware;
mod price_args;
mod prompt_args;
mod sagemaker;
mod secrets;
mod subjects;

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use clap::value_parser;
use serde_json::json;
use tailrace::Options;
use tailrace_bench::{Budgets, Check, Ending, Length, Load, MAX_OPEN, Plan, Results, parse_seconds, parse_traffic};
use tailrace_open::flags::model_args::ModelArgs;
use tailrace_open::flags::remote_args::RemoteArgs;

use self::config::ConfigArgs;
use self::price_args::PriceArgs;
use self::prompt_args::PromptArgs;
use super::note;
use super::report::VerdictArgs;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a folder, a file, s3://bucket/prefix, http(s)://... or sagemaker://endpoint, each with NAME= before it if you like
    #[arg(value_name = "TARGET", required_unless_present = "config", conflicts_with = "config")]
    targets: Vec<String>,

    /// The folder for the results [default: results-TIME, or results-NAME for a config]
    #[arg(short, long, env = "TAILRACE_OUTPUT", value_name = "DIR")]
    output: Option<PathBuf>,

    /// Go on with the benchmark in the folder
    #[arg(long, env = "TAILRACE_RESUME", requires = "output", value_parser = BoolishValueParser::new())]
    resume: bool,

    /// Earlier results, for --fail-on regression
    #[arg(long, env = "TAILRACE_BASELINE", value_name = "DIR")]
    baseline: Option<PathBuf>,

    #[command(flatten)]
    verdict_args: VerdictArgs,

    #[command(flatten)]
    load_args: LoadArgs,

    #[command(flatten)]
    prompt_args: PromptArgs,

    #[command(flatten)]
    price_args: PriceArgs,

    #[command(flatten)]
    config_args: ConfigArgs,

    #[command(flatten)]
    model_args: ModelArgs,

    #[command(flatten)]
    remote_args: RemoteArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
struct LoadArgs {
    /// Clients that each send when their last reply ends, such as 1,4,16 [default: 1]
    #[arg(long, env = "TAILRACE_CONCURRENCY", value_name = "N", value_delimiter = ',', value_parser = |text: &str| count(text, MAX_OPEN as usize))]
    concurrency: Vec<usize>,

    /// Requests a second that arrive at random, whatever the replies do, such as 2,5,10
    #[arg(long, env = "TAILRACE_RATE", value_delimiter = ',', value_parser = parse_traffic, conflicts_with_all = ["concurrency", "config"])]
    rate: Vec<f64>,

    /// For each load [default: 4 for each client, or 10 seconds' worth, and at least 32]
    #[arg(long, env = "TAILRACE_REQUESTS", value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    requests: Option<u64>,

    /// How long each load sends, such as 60s or 5m
    #[arg(long, env = "TAILRACE_DURATION", value_name = "TIME", value_parser = parse_seconds)]
    duration: Option<f64>,

    /// Requests to each target that come first, and are in no figure
    #[arg(long, env = "TAILRACE_WARMUP", value_name = "N", default_value = "1", value_parser = value_parser!(u64).range(..=1_000_000))]
    warmup: u64,

    /// Find the highest concurrency, or with --rate the highest rate, that keeps --slo
    #[arg(long, env = "TAILRACE_SEARCH", value_parser = BoolishValueParser::new())]
    search: bool,

    /// For the made prompts and the arrivals [default: new prompts for each results folder]
    #[arg(long, env = "TAILRACE_SEED")]
    seed: Option<u64>,
}

fn count(text: &str, most: usize) -> Result<usize, String> {
    // Commas part a list, so `1,024` would be 1 and 24.
    if text.len() == 3 && text.starts_with('0') {
        return Err("write a number without a thousands separator, since commas part a list".to_owned());
    }
    text.trim()
        .parse()
        .ok()
        .filter(|count| (1..=most).contains(count))
        .ok_or_else(|| format!("expected a whole number from 1 to {most}"))
}

impl LoadArgs {
    /// What is given replaces a config's.
    fn add_to(&self, plan: &mut Plan) -> Result<()> {
        let clients = self.concurrency.iter().map(|&clients| Load::Concurrency(clients as u32));
        let loads = Vec::from_iter(clients.chain(self.rate.iter().copied().map(Load::Rate)));
        for subject in &mut plan.subjects {
            subject.length = Length { requests: self.requests, seconds: self.duration, ..subject.length };
            if !loads.is_empty() {
                subject.loads = loads.clone();
            }
        }
        (plan.warmup, plan.seed, plan.searches) = (self.warmup, self.seed, self.search);
        if self.search && (loads.len() > 1 || !plan.budgets.limits_time()) {
            bail!("--search needs a time limit in --slo, such as ttft=500ms, and at most one load to start from");
        }
        Ok(())
    }
}

pub fn main(args: Args) -> Result<()> {
    // The other cores make prompts and store records, and a worker that is half idle spends its time on waking up.
    let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let verdict_args = args.verdict_args;
    let retries = args.remote_args.retries();
    let mut options: Options = args.remote_args.add_to(args.model_args.into());
    // A retry would hide a failure in another request's latency.
    options.remote.retries = retries.unwrap_or(0);
    let baseline = args.baseline.map(|folder| Results::read(&folder, None, None)).transpose()?;
    if baseline.is_none() && verdict_args.needs_baseline() {
        bail!("--fail-on regression needs --baseline, with the results to compare with");
    }

    let mut plan = Plan { settings: settings(&options), ..Plan::default() };
    let name = match args.config_args.path() {
        Some(_) if !options.adapters.is_empty() => bail!("a config writes its own requests; leave out --adapter"),
        Some(path) => args.config_args.add_to(&mut plan, path, &args.price_args, &options, runtime.handle())?,
        None => {
            subjects::add_to(&mut plan, args.targets, &args.prompt_args, &args.price_args, &options, runtime.handle())?;
            SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs().to_string()
        }
    };
    (plan.budgets, plan.traffic) = (verdict_args.slo.unwrap_or(plan.budgets), verdict_args.traffic);
    args.load_args.add_to(&mut plan)?;
    if verdict_args.fail_on.contains(&Check::Budget) && plan.budgets == Budgets::default() {
        bail!("--fail-on budget needs --slo, with the budgets to keep");
    }

    let folder = args.output.unwrap_or_else(|| format!("results-{}", name.replace(['/', '\0'], "-")).into());
    let ending =
        tailrace_bench::run(&plan, &folder, args.resume, runtime.handle(), |line| note(super::printable(line)));
    // Requests that are still open are not worth waiting for.
    runtime.shutdown_background();
    let Ending { has_results, error } = ending?;
    if has_results {
        let results = Results::read(&folder, None, None)?;
        verdict_args.show(&results, &folder)?;
        match &results.dead()[..] {
            _ if error.is_some() => {}
            [] => verdict_args.check(&[&results], baseline.as_ref())?,
            dead => bail!("no request to {} succeeded", dead.join(" or ")),
        }
    }
    Ok(error.map_or(Ok(()), Err)?)
}

/// All that would make a resumed run measure something else. Its digest is stored, so it leaves out what is unset.
fn settings(options: &Options) -> String {
    let remote = &options.remote;
    let mut all = json!({
        "dialect": remote.dialect.map(|dialect| dialect.to_string()),
        "remote_model": remote.model,
        "region": remote.region,
        "variant": remote.variant,
        "inference_component": remote.inference_component,
        "custom_attributes": remote.custom_attributes,
        "tokenizer": options.tokenizer,
        "chat_template": options.chat_template.as_ref().map(|path| path.to_string_lossy()),
        "weights": options.weights,
        "revision": options.revision,
        "speculate": options.speculate,
        "device": options.device,
        "tensor_parallel": options.tensor_parallel,
        "threads": options.threads,
        "pin_threads": options.pin_threads,
        "isa": options.isa,
        "context": options.context,
        "kv_cache": options.kv_cache,
        "kv": options.kv,
        "max_batch": options.max_batch,
        "max_queue": options.max_queue,
        "prefix_cache": options.prefix_cache,
        "adapters": Some(&options.adapters).filter(|adapters| !adapters.is_empty()),
        "adapter_memory": options.adapter_memory,
    });
    all.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    all.to_string()
}
