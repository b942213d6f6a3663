//! FMBench's CSV files, with its column names and in its units. Where it has a row for each chunk, there is one for each run.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::export_names::is_plain_csv;
use crate::folder::Record;
use crate::report::sheet;
use crate::results::Row;
use crate::{Error, Results};

const KEY: &str = "experiment_name payload_file instance_type instance_count concurrency";
const MEASURES: &str = "prompt_token_count_mean prompt_token_throughput completion_token_count_mean completion_token_throughput \
    latency_p50 latency_p95 latency_p99 TTFT_p50 TTFT_p99 TPOT_p50 TPOT_p99 transactions_per_minute";
const TOTALS: &str = "experiment_name concurrency payload_file errors successes error_rate all_prompts_token_count \
    all_completions_token_count transactions transactions_per_second";
const ENDPOINT: &str = "instance_type instance_count EndpointName ModelName Image S3Uri";
const PROMPT: &str = "endpoint_name prompt question ground_truth base64_img payload_file";
const ANSWER: &str = "completion prompt_tokens completion_tokens latency time_to_first_token time_per_output_token \
    time_to_last_token uuid experiment_name concurrency";

fn seconds(milliseconds: Option<f64>) -> Value {
    milliseconds.map(|it| it / 1e3).into()
}

fn of_run(row: &Row, column: &str) -> Value {
    let it = &row.figures;
    match column {
        "experiment_name" => json!(it.name),
        "endpoint_name" | "EndpointName" => {
            json!(it.target.trim_start_matches("sagemaker://").trim_start_matches("bedrock://"))
        }
        "payload_file" => json!(it.workload),
        "instance_type" => json!(it.instance_type),
        "instance_count" => json!(it.instances),
        "concurrency" => json!(it.concurrency),
        "errors" => json!(it.errors),
        "successes" | "transactions" => json!(it.requests - it.errors),
        "error_rate" => json!(it.error_rate),
        "all_prompts_token_count" => json!(it.prompt_tokens.total),
        "all_completions_token_count" => json!(it.output_tokens.total),
        "transactions_per_second" => json!(it.requests_per_second),
        "transactions_per_minute" => json!(it.transactions_per_minute),
        "prompt_token_count_mean" => json!(it.prompt_tokens.mean),
        "prompt_token_throughput" => json!(it.prompt_tokens_per_second),
        "completion_token_count_mean" => json!(it.output_tokens.mean),
        "completion_token_throughput" => json!(it.output_tokens_per_second),
        "latency_p50" => seconds(it.latency_ms.p50),
        "latency_p95" => seconds(it.latency_ms.p95),
        "latency_p99" => seconds(it.latency_ms.p99),
        "TTFT_p50" => seconds(it.ttft_ms.p50),
        "TTFT_p99" => seconds(it.ttft_ms.p99),
        "TPOT_p50" => seconds(it.tpot_ms.p50),
        "TPOT_p99" => seconds(it.tpot_ms.p99),
        "price_per_txn" => json!(it.cost.per_10k_transactions.map(|cost| cost / 1e4)),
        "price_per_token" => json!(it.cost.per_million_tokens.map(|cost| cost / 1e6)),
        "any_criterion_failed" => json!(!it.is_within_budgets),
        "duration_in_seconds" => json!(it.seconds),
        "cost" => json!(it.cost.run),
        parameter => row.run.subject.parameters.get(parameter).cloned().unwrap_or_default(),
    }
}

/// FMBench knows a failure by its lack of `completion_tokens`.
fn of_request(record: &Record, row: &Row, column: &str) -> Value {
    let last_token_ms =
        record.ttft_ms.map(|first| first + record.gaps_us.iter().map(|&gap| f64::from(gap) / 1e3).sum::<f64>());
    match column {
        "prompt" => json!(record.prompt),
        "question" => json!(record.question),
        "ground_truth" => json!(record.ground_truth),
        "completion" => json!(record.error.is_none().then_some(&record.text)),
        "prompt_tokens" => json!(record.prompt_tokens),
        "completion_tokens" => json!(record.output_tokens),
        "latency" => seconds(record.error.is_none().then_some(record.latency_ms)),
        "time_to_first_token" => seconds(record.ttft_ms),
        "time_per_output_token" => seconds(record.tpot_ms),
        "time_to_last_token" => seconds(last_token_ms),
        "uuid" => json!(format!("{}-{}", record.run, record.number)),
        _ => of_run(row, column),
    }
}

pub(crate) fn export(results: &Results, folder: &Path) -> Result<(), Error> {
    let Some((exports, source)) = results.manifest.exports.as_ref().zip(results.folder.as_ref()) else { return Ok(()) };
    if !is_plain_csv(&exports.per_request_file) || !is_plain_csv(&exports.all_metrics_file) {
        return Err(Error::Input(format!("{} names a file outside it", source.display())));
    }
    let columns = |groups: &[&'static str]| Vec::from_iter(groups.iter().flat_map(|group| group.split_whitespace()));
    let parameters =
        BTreeSet::from_iter(results.rows.iter().flat_map(|row| row.run.subject.parameters.keys().map(String::as_str)));
    let header = [columns(&[PROMPT]), Vec::from_iter(parameters), columns(&[ANSWER, ENDPOINT])].concat();
    sheet::write(&folder.join(&exports.per_request_file), &header, |add| {
        let cells = |record: Record| {
            header.iter().map(|column| of_request(&record, &results.rows[record.run], column)).collect()
        };
        results.manifest.read_records(source, |record| add(cells(record))).map(drop)
    })?;

    let instance_types = BTreeSet::from_iter(results.rows.iter().map(|row| &row.figures.instance_type));
    let best_on = |name| results.best_of(results.of_interest().filter(|row| &row.figures.instance_type == name));
    let (all, priced) = (
        Vec::from_iter(&results.rows),
        [KEY, "error_rate", MEASURES, "price_per_txn price_per_token any_criterion_failed"],
    );
    let files: [(&str, &[&str], Vec<&Row>); 6] = [
        (&exports.all_metrics_file, &[TOTALS, MEASURES, ENDPOINT], all.clone()),
        ("all_metrics_summary.csv", &[KEY, "error_rate", MEASURES], all.clone()),
        ("error_rates.csv", &[KEY, "error_rate"], all.clone()),
        (
            "endpoint_per_instance_per_run_costs.csv",
            &["experiment_name instance_type instance_count duration_in_seconds cost"],
            all,
        ),
        ("summary_metrics_for_dataset_best_option.csv", &priced, Vec::from_iter(results.best())),
        (
            "summary_metrics_for_dataset_best_option_each_instance_type.csv",
            &priced,
            instance_types.into_iter().filter_map(best_on).collect(),
        ),
    ];
    files.into_iter().try_for_each(|(name, groups, rows)| {
        let header = columns(groups);
        sheet::write(&folder.join(name), &header, |add| {
            rows.into_iter().try_for_each(|row| add(header.iter().map(|it| of_run(row, it)).collect()))
        })
    })
}
