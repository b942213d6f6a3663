//! The names of FMBench's CSV files, which a plan carries and a results folder stores.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::files::Node;

/// The names of the two files that a config chooses.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exports {
    pub(crate) per_request_file: String,
    pub(crate) all_metrics_file: String,
}

pub(crate) fn is_plain_csv(name: &str) -> bool {
    name.to_lowercase().ends_with(".csv") && !name.contains(['/', '\0']) && name != "summary.csv"
}

impl Exports {
    pub(crate) fn read(report: &Node<'_>) -> Result<Self, Error> {
        let name = |key, usual: &str| {
            let name = report.get(key).text()?.unwrap_or_else(|| usual.to_owned());
            if is_plain_csv(&name) {
                Ok(name)
            } else {
                Err(report.get(key).error("must be a name that ends in .csv, other than summary.csv"))
            }
        };
        Ok(Self {
            per_request_file: name("per_inference_request_file", "per_inference_request_results.csv")?,
            all_metrics_file: name("all_metrics_file", "all_metrics.csv")?,
        })
    }
}
