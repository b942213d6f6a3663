//! FMBench's configs, as they are. Nothing is deployed.

mod data;
mod experiment;
mod export;
mod format;
mod place;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use experiment::Experiment;
pub(crate) use export::export;
use tailrace_aws::{Aws, account_of_role};

use self::data::Data;
use self::place::Place;
use crate::export_names::Exports;
use crate::files::{Document, Node, TextFile};
use crate::{Budgets, Counter, Error, Length, Pricing};

/// Stands for the account in the name of a bucket, until one is really read.
const UNKNOWN_ACCOUNT: &str = "ACCOUNT";

pub struct Settings<'a> {
    /// `-A`.
    pub arguments: &'a [(String, String)],
    pub role_arn: Option<&'a str>,
    pub tmp_dir: PathBuf,
    /// In place of the folder or the bucket that the config reads.
    pub data: Option<&'a Path>,
    pub pricing: Option<Pricing>,
    /// In place of the config's.
    pub tokenizer: Option<Counter>,
    pub open_tokenizer: &'a dyn Fn(&str) -> Result<Counter, String>,
    pub aws: Arc<Aws>,
    pub runtime: &'a tokio::runtime::Handle,
    pub note: fn(&str),
}

pub struct Config {
    pub name: String,
    pub title: String,
    pub region: Option<String>,
    pub experiments: Vec<Experiment>,
    pub counter: Counter,
    pub length: Length,
    pub budgets: Budgets,
    pub pricing: Pricing,
    pub exports: Exports,
}

impl Settings<'_> {
    fn placeholder(&self, name: &str) -> Option<String> {
        let (region, account) = (self.aws.region(), self.role_arn.and_then(account_of_role).unwrap_or(UNKNOWN_ACCOUNT));
        let built_in = || match name.split_once('_') {
            Some((side @ ("read" | "write"), "bucket")) => Some(format!("sagemaker-fmbench-{side}-{region}-{account}")),
            Some((side @ ("read" | "write"), "tmpdir")) => {
                Some(self.tmp_dir.join(format!("fmbench-{side}")).to_string_lossy().into())
            }
            Some(("role", "arn")) => Some(self.role_arn.unwrap_or_default().to_owned()),
            _ => (name == "region").then(|| region.to_owned()),
        };
        self.arguments.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.clone()).or_else(built_in)
    }
}

impl Config {
    /// Every mistake is found here, before any request is sent.
    pub fn read(path: &Path, mut settings: Settings<'_>) -> Result<Self, Error> {
        let file = path.to_string_lossy();
        let document = Document::parse(&file, &fill(&file, &TextFile::open(path)?.whole()?, &settings)?)?;
        let root = document.root();
        let listed = root.require("experiments")?;
        let mut experiments =
            listed.items().iter().map(|node| Experiment::read(node, &root)).collect::<Result<Vec<_>, _>>()?;
        for (index, (node, experiment)) in listed.items().iter().zip(&experiments).enumerate() {
            if experiments[..index].iter().any(|other| other.about.name == experiment.about.name) {
                return Err(node.get("name").error("is that of an earlier experiment; give each its own"));
            }
        }
        let first = listed.items().into_iter().next().ok_or_else(|| listed.error("is empty"))?;
        let (report, datasets) = (root.section("report")?, root.section("datasets")?);
        let (budgets, exports) = (budgets(&report)?, Exports::read(&report)?);
        let rounds = [("min", 5), ("max", 105)].map(|(end, usual)| {
            Ok::<_, Error>(
                datasets.get(&format!("{end}_iters_per_combination")).count(1, u32::MAX)?.unwrap_or(usual).into(),
            )
        });
        let [least, most] = rounds;
        let length = Length { rounds: Some([least?, most?]), ..Length::default() };

        let beside = path.with_file_name("");
        let place = Place::find(&root.section("s3_read_data")?, &beside, &settings)?;
        let given = settings.pricing.take();
        let pricing = pricing(&root.get("pricing"), given, &place, &beside, &settings)?;
        let counter = counter(&root, &first, &place, &settings)?;
        let data = Data::read(&root, &place, &counter, settings.note)?;
        for (node, experiment) in listed.items().iter().zip(&mut experiments) {
            experiment.workloads = data.workloads(&node.require("payload_files")?)?;
        }
        if !experiments.iter().flat_map(|it| &it.workloads).any(|workload| workload.is_of_interest) {
            return Err(root
                .get("metrics")
                .get("dataset_of_interest")
                .error("matches no payload file that has prompts"));
        }
        let name = root.section("general")?.get("name").text()?.unwrap_or_else(|| "fmbench".to_owned());
        let title = report.get("title").text()?.unwrap_or_else(|| name.clone());
        let region = root.section("aws")?.get("region").text()?;
        if let unused @ [_, ..] = &document.unused()[..] {
            (settings.note)(&format!("These keys have no effect: {}", unused.join(", ")));
        }
        Ok(Self { name, title, region, experiments, counter, length, budgets, pricing, exports })
    }
}

fn fill(file: &str, text: &str, settings: &Settings<'_>) -> Result<String, Error> {
    let line = |(line, number): (&str, u64)| match format::fill(line, |name| settings.placeholder(name)) {
        _ if line.trim_start().starts_with('#') => Ok(line.to_owned()),
        filled => filled.map_err(|name| {
            Error::at(file, number, format!("`{{{name}}}` has no value; give it with -A {name}=VALUE"))
        }),
    };
    text.split_inclusive('\n').zip(1..).map(line).collect()
}

fn budgets(report: &Node<'_>) -> Result<Budgets, Error> {
    let latitude = report.get("latency_latitude").number()?.unwrap_or(0.01);
    let error_budget = report.get("error_rate_budget");
    let error_rate = error_budget.number()?.unwrap_or(0.0);
    if error_rate > 1.0 {
        return Err(error_budget.error(format!("must be a share from 0 to 1, such as 0.05 for 5%; got {error_rate}")));
    }
    Ok(Budgets {
        latency_ms: report
            .get("latency_budget")
            .number()?
            .map(|seconds| (seconds * 1e6 * (1.0 + latitude)).round() / 1e3),
        cost_per_10k: report.get("cost_per_10k_txn_budget").number()?,
        error_rate,
        ..Budgets::default()
    })
}

fn pricing(
    node: &Node<'_>,
    given: Option<Pricing>,
    place: &Place<'_>,
    beside: &Path,
    settings: &Settings<'_>,
) -> Result<Pricing, Error> {
    let name = match given {
        Some(given) => return Ok(given),
        None if node.is_map() => return Pricing::of(node, "the config"),
        None => node.text()?,
    };
    let Some(name) = name else { return Ok(Pricing::default()) };
    if let Some(path) =
        [beside, &beside.join(".."), Path::new("")].iter().map(|folder| folder.join(&name)).find(|it| it.is_file())
    {
        return Pricing::read(&path);
    }
    match place.open(&format!("configs/{name}"))? {
        Some(file) => Pricing::parse(file),
        None => {
            (settings.note)(&format!(
                "warning: there is no {name} beside the config or the data, so the built-in prices are used"
            ));
            Ok(Pricing::default())
        }
    }
}

/// The data's own tokenizer, or the first experiment's, or else FMBench's estimate.
fn counter(root: &Node<'_>, first: &Node<'_>, place: &Place<'_>, settings: &Settings<'_>) -> Result<Counter, Error> {
    if let Some(given) = &settings.tokenizer {
        return Ok(given.clone());
    }
    let prefix = root.get("s3_read_data").get("tokenizer_prefix");
    let folder = prefix.text()?.unwrap_or_else(|| "tokenizer".to_owned());
    if place.open(&format!("{folder}/tokenizer.json"))?.is_some() {
        return (settings.open_tokenizer)(&place.name(&folder))
            .map_err(|error| prefix.error(format!("cannot be used: {error}")));
    }
    let named =
        first.get("hf_tokenizer_model_id").text()?.or(first.get("model_id").text()?).filter(|id| id.contains('/'));
    let opened = named
        .map_or(Err(format!("{} has no tokenizer.json", place.name(&folder))), |id| (settings.open_tokenizer)(&id));
    Ok(opened.unwrap_or_else(|why| {
        (settings.note)(&format!("warning: lengths are estimated from words, since {why}; give --tokenizer"));
        Counter::Estimate
    }))
}
