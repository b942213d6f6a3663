//! Making, listing and cancelling batches.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_core::Error;

use super::folder::{BATCHES, OBJECT_BYTES};
use super::objects::Status;
use super::{Batch, Index, Store, StoredBatch, not_found, random_id};

/// These three are OpenAI's limits.
const MAX_METADATA_KEYS: usize = 16;
const MAX_METADATA_KEY_CHARS: usize = 64;
const MAX_METADATA_VALUE_CHARS: usize = 512;

/// The body of `POST /v1/batches`.
#[derive(Deserialize)]
pub struct NewBatch {
    input_file_id: String,
    pub endpoint: String,
    completion_window: Option<String>,
    metadata: Option<BTreeMap<String, String>>,
    output_expires_after: Option<Expiry>,
}

#[derive(Deserialize)]
struct Expiry {
    seconds: u64,
}

/// What a server had when a batch was made. No other models may finish it.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Lineup {
    pub models: Vec<String>,
    /// Each one's name, and where it came from.
    pub adapters: Vec<(String, String)>,
}

/// A batch for [`Store::work_on`].
pub struct Unfinished {
    pub id: String,
    pub owner: String,
    pub lineup: Lineup,
    /// It has been cancelled or has expired, so ending it needs no model.
    pub is_ending: bool,
}

impl NewBatch {
    fn check_metadata(&self) -> Result<(), Error> {
        let is_fit = |(key, value): (&String, &String)| {
            key.chars().count() <= MAX_METADATA_KEY_CHARS && value.chars().count() <= MAX_METADATA_VALUE_CHARS
        };
        match self.metadata.iter().all(|pairs| pairs.len() <= MAX_METADATA_KEYS && pairs.iter().all(is_fit)) {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "`metadata` may have {MAX_METADATA_KEYS} keys of {MAX_METADATA_KEY_CHARS} characters, with values of \
                {MAX_METADATA_VALUE_CHARS}"
            ))),
        }
    }
}

/// OpenAI has only `24h`. On a CPU, a large batch may need days.
fn window_seconds(window: &str) -> Option<u64> {
    let in_unit = |(unit, seconds): (char, u64)| window.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(seconds);
    [('h', 3600), ('d', 86_400)].into_iter().find_map(in_unit).filter(|&seconds| seconds > 0 && window.len() < 16)
}

impl Store {
    pub fn create_batch(&self, owner: &str, lineup: Lineup, new: NewBatch, now: u64) -> Result<Batch, Error> {
        new.check_metadata()?;
        let completion_window = new.completion_window.unwrap_or_else(|| "24h".to_owned());
        let longest = self.limits.expiry_seconds.max(86_400);
        let window = window_seconds(&completion_window).filter(|&seconds| seconds <= longest).ok_or_else(|| {
            let days = longest / 86_400;
            Error::invalid(format!("`completion_window` must be hours or days, such as 24h, and at most {days}d"))
        })?;
        let batch = Batch {
            id: random_id("batch_"),
            endpoint: new.endpoint,
            input_file_id: new.input_file_id,
            completion_window,
            created_at: now,
            expires_at: now.saturating_add(window),
            metadata: new.metadata,
            ..Batch::default()
        };
        let mut index = self.index();
        index.file(owner, &batch.input_file_id)?;
        let stored = StoredBatch {
            owner: owner.to_owned(),
            serial: index.next_serial(),
            lineup,
            result_seconds: self.lifetime(new.output_expires_after.map(|expiry| expiry.seconds)),
            kept_until: None,
            batch,
        };
        self.folder.take(OBJECT_BYTES)?;
        self.save(&mut index, stored).inspect_err(|_| self.folder.give_back(OBJECT_BYTES))
    }

    pub(super) fn save(&self, index: &mut Index, stored: StoredBatch) -> Result<Batch, Error> {
        let batch = stored.batch.clone();
        self.folder.write(BATCHES, &batch.id, &stored)?;
        index.batches.insert(batch.id.clone(), stored);
        Ok(batch)
    }

    /// The newest comes first.
    pub fn batches(&self, owner: &str) -> Vec<Batch> {
        let index = self.index();
        let mut own = Vec::from_iter(index.batches.values().filter(|stored| stored.owner == owner));
        own.sort_by_key(|stored| Reverse(stored.serial));
        own.into_iter().map(|stored| stored.batch.clone()).collect()
    }

    pub fn batch(&self, owner: &str, id: &str) -> Result<Batch, Error> {
        self.index().batch(owner, id).map(|stored| stored.batch.clone())
    }

    /// A batch that is over stays as it is.
    pub fn cancel(&self, owner: &str, id: &str, now: u64) -> Result<Batch, Error> {
        let mut index = self.index();
        let mut stored = index.batch(owner, id)?.clone();
        if stored.batch.is_over() || stored.batch.status == Status::Cancelling {
            return Ok(stored.batch);
        }
        stored.batch.set_status(Status::Cancelling, now);
        self.save(&mut index, stored)
    }

    /// The oldest comes first.
    pub fn unfinished(&self, now: u64) -> Vec<Unfinished> {
        let index = self.index();
        let mut all = Vec::from_iter(index.batches.values().filter(|stored| !stored.batch.is_over()));
        all.sort_by_key(|stored| stored.serial);
        let describe = |StoredBatch { owner, lineup, batch, .. }: &StoredBatch| Unfinished {
            id: batch.id.clone(),
            owner: owner.clone(),
            lineup: lineup.clone(),
            is_ending: batch.forced_end(now).is_some(),
        };
        all.into_iter().map(describe).collect()
    }
}

impl Index {
    fn batch(&self, owner: &str, id: &str) -> Result<&StoredBatch, Error> {
        self.batches.get(id).filter(|stored| stored.owner == owner).ok_or_else(|| not_found("batch", id))
    }
}
