//! Takes a batch from wherever it was left to its end: check the input, answer its lines, publish the results.
//!
//! Each stage may be cut off and done again.

use std::collections::HashSet;
use std::time::Duration;

use tailrace_core::{Error, ErrorKind};

use super::folder::OBJECT_BYTES;
use super::objects::{BatchError, Errors, Status};
use super::{Batch, FileObject, Store, StoredBatch};
use crate::input::{Input, Line, LineId};
use crate::journal::{Entry, Journal};
use crate::record::{Record, Tally};
use crate::runner::{self, Answerer};

/// How often a running batch looks whether it has been cancelled or has expired.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

struct Job<'a> {
    store: &'a Store,
    id: &'a str,
    /// Of answers, and of failures.
    journals: [Journal; 2],
    tally: Tally,
}

impl Store {
    /// `clock` tells the time. After an error, or if the future is dropped, the batch is unfinished and can be worked on
    /// again. This reads and writes files without yielding, so give it a thread of its own.
    pub async fn work_on(&self, id: &str, answerer: &dyn Answerer, clock: &dyn Fn() -> u64) -> Result<(), Error> {
        let batch = self.with_batch(id, |stored| stored.batch.clone())?;
        let path = self.folder.content_path(&batch.input_file_id);
        let input = Input { path: &path, limits: self.limits.lines, scope: id, url: Some(&batch.endpoint) };
        let (mut job, done) = Job::open(self, &batch)?;
        let outcome = match job.begin(&input, clock()) {
            Ok(()) => job.answer(&input, done, answerer, clock).await,
            Err(error) => Err(error),
        };
        let failure = |code: &str, error: Error| Some(BatchError { code: code.to_owned(), message: error.to_string() });
        let (status, failure) = match outcome {
            Ok(status) => (status, None),
            Err(error) if error.kind() == ErrorKind::Invalid => (Status::Failed, failure("invalid_file", error)),
            Err(error) if error.kind() == ErrorKind::TooLarge => (Status::Failed, failure("storage_limit", error)),
            Err(error) => return Err(error),
        };
        job.publish(status, failure, clock())
    }

    fn with_batch<T>(&self, id: &str, visit: impl FnOnce(&mut StoredBatch) -> T) -> Result<T, Error> {
        self.index().batches.get_mut(id).map(visit).ok_or_else(Error::bug)
    }
}

impl<'a> Job<'a> {
    /// Also returns the lines that are done.
    fn open(store: &'a Store, batch: &'a Batch) -> Result<(Self, HashSet<LineId>), Error> {
        let (mut done, mut tally) = (HashSet::new(), Tally::default());
        let [answers, failures] = batch.result_ids().map(|id| {
            Journal::open(&store.folder.content_path(&id), |entry: Entry| {
                done.insert(entry.id);
                tally.add(entry.tally);
            })
        });
        let job = Self { store, id: &batch.id, journals: [answers?, failures?], tally };
        job.show_progress().map(|()| (job, done))
    }

    /// The journals are the record of progress, so this is not saved.
    fn show_progress(&self) -> Result<(), Error> {
        self.store.with_batch(self.id, |stored| stored.batch.set_tally(self.tally))
    }

    /// Checks and counts the lines, unless that has been done.
    fn begin(&self, input: &Input<'_>, now: u64) -> Result<(), Error> {
        if self.store.with_batch(self.id, |stored| stored.batch.request_counts.total)? > 0 {
            return Ok(());
        }
        let total = input.check(drop)?;
        let mut index = self.store.index();
        let mut stored = index.batches.get(self.id).ok_or_else(Error::bug)?.clone();
        stored.batch.request_counts.total = total;
        if stored.batch.status == Status::Validating {
            stored.batch.set_status(Status::InProgress, now);
        }
        self.store.save(&mut index, stored).map(drop)
    }

    /// Gives every line a record, and says how the batch has ended.
    async fn answer(
        &mut self,
        input: &Input<'_>,
        mut done: HashSet<LineId>,
        answerer: &dyn Answerer,
        clock: &dyn Fn() -> u64,
    ) -> Result<Status, Error> {
        let (store, id) = (self.store, self.id);
        let forced_end = async {
            loop {
                match store.with_batch(id, |stored| stored.batch.forced_end(clock()))? {
                    Some(status) => return Ok::<_, Error>(status),
                    None => tokio::time::sleep(WATCH_INTERVAL).await,
                }
            }
        };
        let mut answered = Vec::new();
        let run =
            runner::run(lines_left(input, &done)?, answerer, |record| self.keep(&record).map(|id| answered.push(id)));
        let status = tokio::select! {
            biased;
            status = forced_end => status?,
            outcome = run => return outcome.map(|()| Status::Completed),
        };

        done.extend(answered);
        let (code, problem) = match status {
            Status::Cancelled => ("batch_cancelled", "the batch was cancelled before this line was answered"),
            _ => ("batch_expired", "the batch's `completion_window` ended before this line was answered"),
        };
        for line in lines_left(input, &done)? {
            let Line { number, id, custom_id, .. } = line?;
            self.keep(&Record::unanswered(id, custom_id, number, code, problem))?;
        }
        Ok(status)
    }

    fn keep(&mut self, record: &Record) -> Result<LineId, Error> {
        let (line, folder) = (record.to_line(), &self.store.folder);
        folder.take_for_results(line.len() as u64)?;
        let journal = &mut self.journals[usize::from(record.failure().is_some())];
        let entry = journal.append(&line).inspect_err(|_| folder.give_back(line.len() as u64))?;
        self.tally.add(entry.tally);
        self.show_progress().map(|()| entry.id)
    }

    /// Lists the results that there are as files, and then marks the batch as over.
    fn publish(mut self, status: Status, failure: Option<BatchError>, now: u64) -> Result<(), Error> {
        self.journals.iter_mut().try_for_each(Journal::sync)?;
        let mut index = self.store.index();
        let mut stored = index.batches.get(self.id).ok_or_else(Error::bug)?.clone();
        let StoredBatch { owner, result_seconds, batch, .. } = &mut stored;
        let ids = batch.result_ids();
        let slots = [(&mut batch.output_file_id, "output"), (&mut batch.error_file_id, "error")];
        for ((id, journal), (slot, kind)) in ids.into_iter().zip(&self.journals).zip(slots) {
            if journal.len() > 0 {
                if !index.files.contains_key(&id) {
                    self.store.folder.take_anyway(OBJECT_BYTES);
                }
                let name = format!("{}_{kind}.jsonl", self.id);
                let file = FileObject::new(id.clone(), name, "batch_output", journal.len(), now, *result_seconds);
                self.store.add_file(&mut index, owner, file)?;
                *slot = Some(id);
            }
        }
        batch.errors = failure.map(|failure| Errors { data: vec![failure] });
        batch.set_status(status, now);
        stored.kept_until = Some(now.saturating_add(self.store.limits.expiry_seconds));
        self.store.save(&mut index, stored).map(drop)
    }
}

fn lines_left(input: &Input<'_>, done: &HashSet<LineId>) -> Result<impl Iterator<Item = Result<Line, Error>>, Error> {
    Ok(input.lines()?.filter(|line| !line.as_ref().is_ok_and(|line| done.contains(&line.id))))
}
