//! `tailrace report`, and how `tailrace bench` ends.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tailrace_bench::{Budgets, Check, Results, Table, parse_traffic};

use super::json_flag::JsonFlag;
use super::table::table;
use super::{note, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Folders that `tailrace bench` wrote. Of several, the first is the baseline
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,

    /// Where the report goes [default: the folder itself, or `comparison` for several]
    #[arg(short, long, env = "TAILRACE_OUTPUT", value_name = "DIR")]
    output: Option<PathBuf>,

    #[command(flatten)]
    verdict_args: VerdictArgs,
}

#[derive(clap::Args)]
pub struct VerdictArgs {
    /// Budgets: any of ttft=500ms, tpot=50ms and latency=5s for p95, errors=1%, and cost=20 for 10,000 requests
    #[arg(long, env = "TAILRACE_SLO", value_name = "LIMITS")]
    pub slo: Option<Budgets>,

    /// Say how many instances this needs, such as 100/s or 5000/min
    #[arg(long, env = "TAILRACE_TRAFFIC", value_name = "RATE", value_parser = parse_traffic)]
    pub traffic: Option<f64>,

    /// Exit with 1 on any of budget, errors and regression[=10%]
    #[arg(long, env = "TAILRACE_FAIL_ON", value_name = "CHECKS", value_delimiter = ',')]
    pub fail_on: Vec<Check>,

    #[command(flatten)]
    json: JsonFlag,
}

impl VerdictArgs {
    pub fn needs_baseline(&self) -> bool {
        self.fail_on.iter().any(|check| matches!(check, Check::Regression(_)))
    }

    /// Also writes the summaries and the report.
    pub fn show(&self, results: &Results, folder: &Path) -> Result<()> {
        results.write(folder)?;
        results.warnings().iter().for_each(|warning| note(format_args!("warning: {}", printable(warning))));
        note(format_args!("The report is {}", folder.join("report.html").display()));
        let Table { headings, first_figure, rows } = results.table();
        let text = [
            table(&headings, first_figure, rows.into_iter()),
            results.token_sources(),
            String::new(),
            results.verdict(),
        ];
        self.json.print(results.summary(), printable(&text.join("\n")))
    }

    fn failures(&self, all: &[&Results], baseline: Option<&Results>) -> Vec<String> {
        all.iter()
            .flat_map(|results| self.fail_on.iter().flat_map(move |&check| results.failures(check, baseline)))
            .collect()
    }

    pub fn check(&self, all: &[&Results], baseline: Option<&Results>) -> Result<()> {
        fail_for(self.failures(all, baseline))
    }
}

fn fail_for(failures: Vec<String>) -> Result<()> {
    if failures.is_empty() { Ok(()) } else { bail!("{}", printable(&failures.join("; "))) }
}

pub fn main(Args { folders, output, verdict_args }: Args) -> Result<()> {
    let first = Results::read(&folders[0], verdict_args.slo, verdict_args.traffic)?;
    if folders.len() == 1 {
        if verdict_args.needs_baseline() {
            bail!("--fail-on regression needs two folders: the baseline, and then the new results");
        }
        verdict_args.show(&first, output.as_ref().unwrap_or(&folders[0]))?;
        return verdict_args.check(&[&first], None);
    }
    let (label, (budgets, traffic)) =
        (|folder: &PathBuf| folder.to_string_lossy().trim_end_matches('/').to_owned(), first.aims());
    let others = folders[1..].iter().map(|folder| Ok((label(folder), Results::read(folder, Some(budgets), traffic)?)));
    let others: Vec<_> = others.collect::<Result<_>>()?;
    let failures = verdict_args.failures(&Vec::from_iter(others.iter().map(|(_, results)| results)), Some(&first));
    verdict_args.show(&first.compare(&label(&folders[0]), others), &output.unwrap_or_else(|| "comparison".into()))?;
    fail_for(failures)
}
