//! The rows that each target has been sent, to count those that come again.

use std::collections::HashSet;

use twox_hash::XxHash3_64;

use super::{Item, Prompts, Workload};
use crate::Subject;

/// A hash for each pair of a target and a prompt, so it grows no larger than the datasets.
#[derive(Default)]
pub(crate) struct SentPrompts(HashSet<u64>);

impl SentPrompts {
    /// Says whether the prompt is new to the target.
    pub fn add(&mut self, subject: &Subject, item: &Item) -> bool {
        // Subjects with one address share its cache. A model of this process is loaded anew for each.
        let cache = if subject.is_remote { &subject.about.target } else { &subject.about.name };
        let seed = XxHash3_64::oneshot(cache.as_bytes());
        self.0.insert(XxHash3_64::oneshot_with_seed(seed, item.prompt_outline().to_string().as_bytes()))
    }

    /// Adds requests that are not counted here: the warm-up's, and those from before a benchmark was resumed.
    pub fn add_numbers(&mut self, subject: &Subject, workload: &Workload, numbers: impl Iterator<Item = i64>) {
        if let Prompts::Listed(dataset) = &workload.prompts {
            for number in numbers {
                let rows = workload.work.prompt_numbers(number).map(|row| dataset.row(row).into());
                self.add(subject, &Item::joined(rows.collect()));
            }
        }
    }
}
