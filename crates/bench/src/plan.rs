//! What is to be measured. A run is one subject, with one workload, under one load.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tailrace_aws::Aws;
use tailrace_core::Generate;
use twox_hash::XxHash3_64;

use crate::envelope::Envelope;
use crate::export_names::Exports;
use crate::{Budgets, Counter, Error, Price, Workload};

/// Requests that may be open at once.
pub const MAX_OPEN: u32 = 20_000;
const LEAST_REQUESTS: u64 = 32;

#[derive(Default)]
pub struct Plan {
    pub title: String,
    pub subjects: Vec<Subject>,
    pub budgets: Budgets,
    /// Requests a second, to size a fleet for.
    pub traffic: Option<f64>,
    /// Requests before each subject's first run.
    pub warmup: u64,
    /// Without one, each results folder draws a seed for its prompts, and the arrivals are always the same.
    pub seed: Option<u64>,
    /// Each subject's first load is then only where a search starts.
    pub searches: bool,
    pub exports: Option<Exports>,
    /// Whatever else decides who answers, and how.
    pub settings: String,
    /// All that is stored or shown of a reply goes through each of these.
    pub secret_filters: Vec<Box<SecretFilter>>,
}

/// Strikes one target's credentials out of a text.
type SecretFilter = dyn Fn(&str) -> String;

type Opened = Result<Arc<dyn Generate>, String>;

pub struct Subject {
    pub about: About,
    /// A model of this process is loaded only when its turn comes.
    pub open: Box<dyn Fn() -> Opened>,
    pub is_remote: bool,
    pub counter: Counter,
    pub watched: Option<Watched>,
    pub envelope: Option<Envelope>,
    pub workloads: Vec<Workload>,
    pub loads: Vec<Load>,
    pub length: Length,
}

/// A SageMaker endpoint whose metrics are read from CloudWatch.
pub struct Watched {
    pub aws: Arc<Aws>,
    pub endpoint: String,
    /// `None` is the one that answers.
    pub variant: Option<String>,
    /// An inference component has metrics of its own, in place of the variant's.
    pub component: Option<String>,
}

/// What is stored of a subject.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct About {
    pub name: String,
    /// Without any password or query.
    pub target: String,
    pub is_streamed: bool,
    pub instance_type: Option<String>,
    pub instances: u64,
    pub price: Option<Price>,
    /// Something else answered in SageMaker's place, as `tailrace local` does. Older results do not say.
    pub is_stand_in: Option<bool>,
    /// FMBench's, for its files.
    pub parameters: serde_json::Map<String, Value>,
}

impl About {
    /// Brings a stored run's subject up to date for a resumed benchmark, which may be told a price that it lacked.
    pub(crate) fn resume_as(&mut self, now: &Self) -> Result<(), Error> {
        let has_moved = self.instance_type.is_some()
            && now.instance_type.is_some()
            && (&self.instance_type, self.instances) != (&now.instance_type, now.instances);
        match self.is_stand_in {
            Some(was_stand_in) if has_moved || Some(was_stand_in) != now.is_stand_in => Err(Error::Input(format!(
                "{} was measured on {}, and is now on {}; name another folder with -o",
                self.name,
                self.hardware(),
                now.hardware()
            ))),
            None if has_moved => Ok(()),
            _ => {
                if now.price.is_some() || now.is_stand_in == Some(true) {
                    *self = now.clone();
                }
                Ok(())
            }
        }
    }

    fn hardware(&self) -> String {
        match (&self.instance_type, self.is_stand_in) {
            (_, Some(true)) => "a stand-in for SageMaker".to_owned(),
            (Some(name), _) => format!("{} x {name}", self.instances),
            (None, _) => "instances of no known type".to_owned(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Load {
    /// Each client sends when its last reply has ended.
    Concurrency(u32),
    /// Poisson arrivals a second, whatever the replies do.
    Rate(f64),
}

impl Load {
    pub(crate) fn amount(self) -> f64 {
        match self {
            Self::Concurrency(clients) => clients.into(),
            Self::Rate(rate) => rate,
        }
    }

    pub(crate) fn clients(self) -> Option<u32> {
        if let Self::Concurrency(clients) = self { Some(clients) } else { None }
    }

    pub(crate) fn rate(self) -> Option<f64> {
        if let Self::Rate(rate) = self { Some(rate) } else { None }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Concurrency(1) => f.write_str("1 client"),
            Self::Concurrency(clients) => write!(f, "{clients} clients"),
            Self::Rate(rate) => write!(f, "{rate} a second"),
        }
    }
}

/// Of each run. It ends at the first limit that it meets.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Length {
    pub requests: Option<u64>,
    pub seconds: Option<f64>,
    /// FMBench's: once through the prompts, within so many requests for each client.
    pub rounds: Option<[u64; 2]>,
}

impl Length {
    /// `None` if only time ends the run.
    pub(crate) fn requests(self, load: Load, workload: &Workload) -> Option<u64> {
        let clients = load.clients().map(u64::from);
        self.requests.or(match (self.rounds.zip(clients), load) {
            _ if self.seconds.is_some() => None,
            (Some(([least, most], clients)), _) => {
                Some(clients * workload.rows().unwrap_or(0).div_ceil(clients).min(most).max(least))
            }
            (_, Load::Concurrency(clients)) => Some(LEAST_REQUESTS.max(4 * u64::from(clients))),
            (_, Load::Rate(rate)) => Some(LEAST_REQUESTS.max((10.0 * rate) as u64)),
        })
    }
}

impl Plan {
    pub(crate) fn failure(&self, subject: &Subject, error: impl ToString) -> Error {
        Error::Target(format!("{}: {}", subject.about.name, self.scrubbed(error.to_string())))
    }

    pub(crate) fn scrubbed(&self, text: String) -> String {
        self.secret_filters.iter().fold(text, |text, filter| filter(&text))
    }

    /// Of all that decides which requests are sent. A benchmark is resumed only if this is the same.
    pub(crate) fn digest(&self) -> String {
        let subject = |Subject { about, envelope, workloads, loads, length, .. }: &Subject| {
            let workloads = Vec::from_iter(workloads.iter().map(Workload::outline));
            let loads = Vec::from_iter(loads.iter().map(Load::to_string));
            let all = json!([about.name, about.target, about.is_streamed, about.parameters, workloads, loads, length]);
            match envelope {
                Some(envelope) => json!([all, envelope.outline()]),
                None => all,
            }
        };
        let aim = self.searches.then(|| self.budgets.to_string());
        let subjects = Vec::from_iter(self.subjects.iter().map(subject));
        let seed = self.seed.unwrap_or(0);
        let outline = json!({"seed": seed, "settings": self.settings, "search": aim, "subjects": subjects});
        format!("{:016x}", XxHash3_64::oneshot(outline.to_string().as_bytes()))
    }
}
