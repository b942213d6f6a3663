//! What a benchmark stores: `runs.json` and `requests.jsonl`. All else in its folder is derived from these.
//! Every later release must go on reading every version that was released.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::atomic::write_text;
use crate::counter::CountedBy;
use crate::export_names::Exports;
use crate::{About, Budgets, Error, Load};

pub(crate) const FORMAT_VERSION: u64 = 1;
const MANIFEST: &str = "runs.json";
const RECORDS: &str = "requests.jsonl";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub version: u64,
    pub title: String,
    /// The plan's.
    pub digest: String,
    /// Of the made prompts. Older results do not say: theirs is `--seed`, or 0.
    pub seed: Option<u64>,
    pub budgets: Budgets,
    pub traffic: Option<f64>,
    pub is_search: bool,
    pub exports: Option<Exports>,
    /// Every run that was planned has ended.
    pub is_complete: bool,
    /// Those that have begun.
    pub runs: Vec<Run>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    pub subject: About,
    pub workload: String,
    pub is_of_interest: bool,
    pub load: Load,
    /// What was asked for exactly.
    pub prompt_tokens: Option<usize>,
    pub output_tokens: Option<usize>,
    pub shares_a_prefix: bool,
    pub is_finished: bool,
    /// In seconds since 1970. Of a run that was resumed, the last stint's.
    pub window: [f64; 2],
    /// Of an open loop that has ended: it has taken at least this long, though its last reply came sooner.
    pub planned_seconds: Option<f64>,
    /// The share of the time for which the load generator was too busy to notice a reply.
    pub busy_share: f64,
    pub variant: Option<String>,
    pub endpoint_metrics: Option<BTreeMap<String, f64>>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    /// An index into the manifest's runs.
    pub run: usize,
    pub number: i64,
    /// From the run's start, less any time for which it was stopped.
    pub start_s: f64,
    pub latency_ms: f64,
    pub lag_ms: f64,
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub prompt_tokens: Option<usize>,
    pub output_tokens: Option<usize>,
    pub cached_tokens: usize,
    pub guessed_tokens: usize,
    pub prompt_counted_by: Option<CountedBy>,
    pub output_counted_by: Option<CountedBy>,
    /// Whether the target had been sent this row's prompt before. Made prompts and older results do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_repeat: Option<bool>,
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ground_truth: Option<String>,
    /// Between the chunks that held tokens.
    pub gaps_us: Vec<u32>,
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(MANIFEST);
        if !path.exists() {
            return Err(Error::Input(format!(
                "{} has no {MANIFEST}; name a folder that `tailrace bench` wrote",
                folder.display()
            )));
        }
        let damaged = |error: serde_json::Error| {
            Error::at(&path.to_string_lossy(), error.line().max(1) as u64, format!("this is damaged: {error}"))
        };
        let value: Value = serde_json::from_str(&crate::files::TextFile::open(&path)?.whole()?).map_err(damaged)?;
        match value["version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            Some(newer) => Err(Error::Input(format!(
                "{} has format version {newer}, and this Tailrace reads up to {FORMAT_VERSION}; upgrade",
                path.display()
            ))),
            None => serde_json::from_value(value).map_err(damaged),
        }
    }

    /// Returns the length of the whole lines. A kill may have left part of another.
    pub fn read_records(&self, folder: &Path, mut each: impl FnMut(Record) -> Result<(), Error>) -> Result<u64, Error> {
        let path = folder.join(RECORDS);
        let (mut lines, mut line, mut len) =
            (BufReader::new(File::open(&path).map_err(Error::io(&path))?), Vec::new(), 0);
        for number in 1.. {
            line.clear();
            if lines.read_until(b'\n', &mut line).map_err(Error::io(&path))? == 0 || !line.ends_with(b"\n") {
                break;
            }
            len += line.len() as u64;
            let damaged = |problem: String| {
                Error::at(&path.to_string_lossy(), number, format!("this is damaged: {problem}; delete the line"))
            };
            match serde_json::from_slice::<Record>(&line) {
                Ok(record) if record.run < self.runs.len() => each(record)?,
                Ok(record) => return Err(damaged(format!("{MANIFEST} has no run {}", record.run))),
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(error) => return Err(damaged(error.to_string())),
            }
        }
        Ok(len)
    }
}

/// A folder that this process alone writes to.
pub(crate) struct Folder {
    path: PathBuf,
    pub manifest: Manifest,
    records: BufWriter<File>,
}

impl Folder {
    /// `earlier` gets the records of a run that is resumed. Nothing is stored before the first `save`.
    pub fn open(
        path: &Path,
        mut manifest: Manifest,
        resumes: bool,
        mut earlier: impl FnMut(Record),
    ) -> Result<Self, Error> {
        let (shown, records) = (path.display(), path.join(RECORDS));
        let file = fs::create_dir_all(path).and_then(|()| File::options().append(true).create(true).open(&records));
        let file = file.map_err(Error::io(path))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::Input(format!("another `tailrace bench` is writing to {shown}")));
        }
        if file.metadata().map_err(Error::io(&records))?.len() > 0 {
            if !resumes {
                return Err(Error::Input(format!(
                    "{shown} has results; go on with --resume -o {shown}, or name another folder with -o"
                )));
            }
            let stored = Manifest::read(path)?;
            if stored.digest != manifest.digest {
                let advice = "give the same targets, prompts, loads and seed, or name another folder with -o";
                return Err(Error::Input(format!("{shown} has the results of another benchmark; {advice}")));
            }
            let whole = stored.read_records(path, |record| {
                earlier(record);
                Ok(())
            })?;
            file.set_len(whole).map_err(Error::io(&records))?;
            manifest.seed = stored.seed;
            manifest.runs = stored.runs;
        } else if resumes && let Some(stored) = Manifest::read(path).ok().filter(|it| it.digest == manifest.digest) {
            // It was stopped before its first reply.
            manifest.seed = stored.seed;
        }
        Ok(Self { path: path.to_owned(), manifest, records: BufWriter::with_capacity(1 << 16, file) })
    }

    pub fn save(&mut self) -> Result<(), Error> {
        self.flush()?;
        self.records.get_ref().sync_data().map_err(Error::io(&self.path))?;
        write_text(&self.path.join(MANIFEST), &format!("{:#}\n", serde_json::json!(self.manifest)))
    }

    pub fn add(&mut self, record: &Record) -> Result<(), Error> {
        let written = serde_json::to_writer(&mut self.records, record).map_err(io::Error::from);
        written.and_then(|()| self.records.write_all(b"\n")).map_err(Error::io(&self.path))
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.records.flush().map_err(Error::io(&self.path))
    }
}
