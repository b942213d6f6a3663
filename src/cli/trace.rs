//! `tailrace trace`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tailrace_model::{StepTrace, TracedJob};
use tailrace_open::flags::model_args::WeightArgs;

use super::json_flag::JsonFlag;
use super::table::table;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a folder, a .gguf, .tar.gz or .mar file, or s3://bucket/prefix
    model: String,

    /// The length of the prompt whose last step is traced, and then the step after it
    #[arg(long, env = "TAILRACE_PROMPT_TOKENS", value_name = "N", default_value_t = 512)]
    prompt_tokens: usize,

    /// Run each step so many times, and keep each task's shortest time
    #[arg(long, env = "TAILRACE_ROUNDS", value_name = "N", default_value = "3")]
    rounds: NonZero<u8>,

    #[command(flatten)]
    json: JsonFlag,

    #[command(flatten)]
    weight_args: WeightArgs,
}

pub fn main(Args { model, prompt_tokens, rounds, json, weight_args }: Args) -> Result<()> {
    let traces = tailrace_open::inspect::trace(&model, &weight_args.into(), prompt_tokens, rounds.get().into())?;
    let threads = traces.threads;
    json.print(
        json!({"threads": threads, "prefill": to_json(&traces.prefill), "decode": to_json(&traces.decode)}),
        format_args!(
            "{}\n\n{}",
            summary("Prefill", &traces.prefill, threads),
            summary("Decode", &traces.decode, threads)
        ),
    )
}

/// Times are in seconds.
fn to_json(StepTrace { rows, trace }: &StepTrace) -> Value {
    let job = |job: &TracedJob| {
        json!({
            "name": job.name,
            "serial_before": job.serial_before.as_secs_f64(),
            "critical_path": job.critical_path().as_secs_f64(),
            "tasks": Vec::from_iter(job.tasks.iter().map(|task| task.time.as_secs_f64())),
        })
    };
    let jobs = Vec::from_iter(trace.jobs.iter().map(job));
    json!({"rows": rows, "jobs": jobs, "serial_after": trace.serial_after.as_secs_f64()})
}

/// A table with a line for the jobs of each name and number of tasks, and one for the time between jobs.
fn summary(title: &str, StepTrace { rows, trace }: &StepTrace, threads: usize) -> String {
    let mut kinds = BTreeMap::<_, Vec<&TracedJob>>::new();
    trace.jobs.iter().for_each(|job| kinds.entry((&job.name, job.tasks.len())).or_default().push(job));
    let serial = trace.jobs.iter().map(|job| job.serial_before).sum::<Duration>() + trace.serial_after;
    let line = |name: &str, counts: [String; 2], jobs: &[&TracedJob], serial: Duration| {
        let work = jobs.iter().map(|job| job.work()).sum::<Duration>() + serial;
        let path = jobs.iter().map(|job| job.critical_path()).sum::<Duration>() + serial;
        let [work_ms, path_ms] = [work, path].map(|time| format!("{:.3}", 1e3 * time.as_secs_f64()));
        let busy = format!("{:.0}%", 100.0 * work.div_duration_f64(path) / threads as f64);
        [name.to_owned()].into_iter().chain(counts).chain([work_ms, path_ms, busy]).collect()
    };
    let of_kinds = kinds.iter().filter(|((_, tasks), _)| *tasks > 0).map(|((name, tasks), jobs)| {
        line(name, [jobs.len(), *tasks].map(|count| count.to_string()), jobs, Duration::ZERO)
    });
    let between = line("between jobs", Default::default(), &[], serial);
    let all = line("all", Default::default(), &Vec::from_iter(&trace.jobs), serial);
    let headings = ["JOB", "COUNT", "TASKS", "WORK MS", "CRITICAL PATH MS", "BUSY"];
    format!("{title}: rows {rows}, threads {threads}\n{}", table(&headings, 1, of_kinds.chain([between, all])))
}
