//! CSV files.

use std::path::Path;

use serde_json::{Value, json};

use crate::{Error, Results, atomic};

/// Each is a path in a run's entry of `summary.json`, and has underscores for slashes in the header.
const COLUMNS: &str = "name target workload concurrency rate instance_type instances is_finished requests errors error_rate \
    seconds requests_per_second transactions_per_minute goodput_per_second prompt_tokens_per_second output_tokens_per_second \
    prompt_tokens/mean prompt_tokens/counted_by output_tokens/mean output_tokens/counted_by cost/run cost/per_10k_transactions \
    cost/per_million_tokens cost/per_million_output_tokens cost/instances_for_traffic cost/hourly_for_traffic is_within_budgets";

pub(crate) type AddRow<'a> = &'a mut dyn FnMut(Vec<Value>) -> Result<(), Error>;

/// A spreadsheet would run text that starts as a formula does.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub(crate) fn write(
    path: &Path,
    header: &[&str],
    rows: impl FnOnce(AddRow<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    atomic::write(path, |out| {
        let mut sheet = csv::Writer::from_writer(out);
        let mut add = |row: Vec<Value>| sheet.write_record(row.iter().map(cell)).map_err(Error::io(path));
        add(header.iter().map(|&name| name.into()).collect()).and_then(|()| rows(&mut add))?;
        sheet.flush().map_err(Error::io(path))
    })
}

pub(crate) fn write_summary_csv(results: &Results, path: &Path) -> Result<(), Error> {
    let of_time =
        |time| ["count", "mean", "p50", "p90", "p95", "p99"].map(|statistic| format!("{time}_ms/{statistic}"));
    let times = ["latency", "ttft", "tpot", "itl"].into_iter().flat_map(of_time);
    let columns =
        Vec::from_iter(COLUMNS.split_whitespace().map(str::to_owned).chain(times).chain(["repeats".to_owned()]));
    let header = Vec::from_iter(columns.iter().map(|column| column.replace('/', "_")));
    write(path, &Vec::from_iter(header.iter().map(String::as_str)), |add| {
        results.rows.iter().map(|row| json!(row.figures)).try_for_each(|run| {
            add(columns.iter().map(|column| run.pointer(&format!("/{column}")).cloned().unwrap_or_default()).collect())
        })
    })
}
