//! OpenAI's file and batch objects. They are stored as they are sent, so a change to them is a new format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::record::Tally;

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "object", rename = "file")]
pub struct FileObject {
    pub id: String,
    pub bytes: u64,
    pub created_at: u64,
    pub expires_at: u64,
    pub filename: String,
    pub purpose: String,
    pub status: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    #[default]
    Validating,
    InProgress,
    Cancelling,
    Completed,
    Failed,
    Expired,
    Cancelled,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(tag = "object", rename = "batch")]
pub struct Batch {
    pub id: String,
    pub(super) endpoint: String,
    pub(super) input_file_id: String,
    pub(super) completion_window: String,
    pub(super) status: Status,
    pub(super) output_file_id: Option<String>,
    pub(super) error_file_id: Option<String>,
    pub(super) errors: Option<Errors>,
    pub(super) created_at: u64,
    pub(super) in_progress_at: Option<u64>,
    pub(super) expires_at: u64,
    pub(super) finalizing_at: Option<u64>,
    pub(super) completed_at: Option<u64>,
    pub(super) failed_at: Option<u64>,
    pub(super) expired_at: Option<u64>,
    pub(super) cancelling_at: Option<u64>,
    pub(super) cancelled_at: Option<u64>,
    pub(super) request_counts: RequestCounts,
    pub(super) usage: Usage,
    pub(super) metadata: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "object", rename = "list")]
pub(super) struct Errors {
    pub data: Vec<BatchError>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct BatchError {
    pub code: String,
    pub message: String,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct RequestCounts {
    pub total: usize,
    completed: usize,
    failed: usize,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Usage {
    input_tokens: u64,
    input_tokens_details: InputDetails,
    output_tokens: u64,
    output_tokens_details: OutputDetails,
    total_tokens: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
struct InputDetails {
    cached_tokens: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
struct OutputDetails {
    reasoning_tokens: u64,
}

impl FileObject {
    pub(super) fn new(id: String, filename: String, purpose: &str, bytes: u64, now: u64, lifetime: u64) -> Self {
        let (purpose, status) = (purpose.to_owned(), "processed".to_owned());
        Self { id, bytes, created_at: now, expires_at: now.saturating_add(lifetime), filename, purpose, status }
    }
}

impl Batch {
    pub(super) fn is_over(&self) -> bool {
        !matches!(self.status, Status::Validating | Status::InProgress | Status::Cancelling)
    }

    /// How it must end, if it may answer no more lines.
    pub(super) fn forced_end(&self, now: u64) -> Option<Status> {
        match self.status {
            Status::Cancelling => Some(Status::Cancelled),
            _ => (now >= self.expires_at).then_some(Status::Expired),
        }
    }

    /// The ids of its files of answers and of failures. They grow while it runs, and are listed once it is over.
    pub(super) fn result_ids(&self) -> [String; 2] {
        ["output", "errors"].map(|kind| format!("file-{}-{kind}", self.id.trim_start_matches("batch_")))
    }

    pub(super) fn set_status(&mut self, status: Status, now: u64) {
        self.status = status;
        let time = match status {
            Status::Validating => return,
            Status::InProgress => &mut self.in_progress_at,
            Status::Cancelling => &mut self.cancelling_at,
            Status::Completed => {
                self.finalizing_at = Some(now);
                &mut self.completed_at
            }
            Status::Failed => &mut self.failed_at,
            Status::Expired => &mut self.expired_at,
            Status::Cancelled => &mut self.cancelled_at,
        };
        *time = Some(now);
    }

    pub(super) fn set_tally(&mut self, tally: Tally) {
        self.request_counts.completed = tally.completed;
        self.request_counts.failed = tally.failed;
        self.usage = Usage {
            input_tokens: tally.input_tokens,
            input_tokens_details: InputDetails { cached_tokens: tally.cached_tokens },
            output_tokens: tally.output_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: tally.reasoning_tokens },
            total_tokens: tally.input_tokens.saturating_add(tally.output_tokens),
        };
    }
}
