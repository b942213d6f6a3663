//! Sends one run's load, stores each request as it ends, and gives up on a target that only fails.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::Session;
use crate::folder::{Record, Run};
use crate::load::{self, News, Stint};
use crate::measure::Heard;
use crate::progress::Progress;
use crate::prompts::Feed;
use crate::tally::Tally;
use crate::warmup::{Warm, is_lasting, is_refusal};
use crate::{Error, Load, Prompts, Subject, Work, Workload};

/// So many failures in a row, and two more for each client, end a run.
const HOPELESS_FAILURES: u32 = 20;
/// Unless their kind says that waiting is no use, they must also have gone on for this long.
const HOPELESS_AFTER: Duration = Duration::from_secs(5);
const MESSAGE_CHARS: usize = 500;

fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

impl Session<'_> {
    pub(super) fn run_one(
        &mut self,
        subject: &Subject,
        warm: &mut Option<Warm>,
        workload: &Workload,
        load: Load,
        first_number: i64,
    ) -> Result<(Run, Tally), Error> {
        let index = self.ended.len();
        let mut tally = self.earlier.remove(&index).unwrap_or_default();
        self.sent.add_numbers(subject, workload, tally.ended());
        if let Some(stored) = self.folder.manifest.runs.get(index).filter(|stored| stored.is_finished) {
            return Ok((stored.clone(), tally));
        }
        let opened = warm.take().map_or_else(|| self.warm_up(subject), Ok)?;
        let Warm { model, habits } = warm.insert(opened).clone();
        self.folder.manifest.runs.truncate(index);
        self.folder.manifest.runs.push(new_run(subject, workload, load));
        self.folder.save()?;

        let requests = subject.length.requests(load, workload);
        let left = requests.map_or(usize::MAX, |count| count.saturating_sub(tally.requests) as usize);
        let stint = Stint {
            load,
            numbers: Box::new(tally.unsent(first_number).take(left)),
            seconds: subject.length.seconds.map(|seconds| (seconds - tally.seconds).max(0.0)),
            count: requests.map(|_| left),
            seed: self.plan.seed.unwrap_or(0) ^ (first_number as u64 + tally.requests),
        };
        let label = format!("{}, {}, {load}", subject.about.name, workload.name);
        let mut progress = Progress::new(label, requests, self.note);
        let news = load::start(
            stint,
            Feed::new(subject, workload, self.seed_of(subject), habits),
            Arc::clone(&model),
            self.runtime.clone(),
        );
        let given_up = self.follow(news, subject, workload, &mut tally, &mut progress)?;
        // Under too much load a server may refuse everything. One that still does so for a lone request is dead.
        if let Some(failure) = &given_up {
            std::thread::sleep(Duration::from_millis(500));
            let (_, request) = Feed::new(subject, workload, self.seed_of(subject), habits).request(-1);
            if self.runtime.block_on(Heard::default().listen(&*model, request)).is_err() {
                return Err(self.plan.failure(subject, failure));
            }
        }

        let run = &mut self.folder.manifest.runs[index];
        run.is_finished = true;
        let planned = load
            .rate()
            .filter(|_| given_up.is_none())
            .map(|rate| [requests.map(|count| count as f64 / rate), subject.length.seconds]);
        run.planned_seconds = planned.into_iter().flatten().flatten().reduce(f64::min);
        run.notes.extend(given_up.map(|failure| format!("it was cut short, since {}", self.plan.scrubbed(failure))));
        let run = run.clone();
        self.folder.save()?;
        progress.finish(&tally);
        Ok((run, tally))
    }

    /// Returns the failure for which it gave up, if it did.
    fn follow(
        &mut self,
        mut news: tokio::sync::mpsc::Receiver<News>,
        subject: &Subject,
        workload: &Workload,
        tally: &mut Tally,
        progress: &mut Progress,
    ) -> Result<Option<String>, Error> {
        let (index, offset_s, mut batch) = (self.ended.len(), tally.seconds, Vec::new());
        let [mut began, mut succeeded] = [Instant::now(); 2];
        let (mut busy, mut failures) = (Duration::ZERO, 0);
        while news.blocking_recv_many(&mut batch, 256) > 0 {
            for item in batch.drain(..) {
                let run = &mut self.folder.manifest.runs[index];
                match item {
                    News::Began(at) => (began, run.window) = (at, [unix_time(); 2]),
                    News::Heartbeat(late) => busy += late,
                    News::Ended(mut measured) => {
                        (run.variant, run.window[1]) =
                            (run.variant.take().or(measured.heard.variant.take()), unix_time());
                        let (error, clients) =
                            (measured.outcome.as_ref().err().cloned(), run.load.clients().unwrap_or(0));
                        let start_s = offset_s + (measured.began - began).as_micros() as f64 / 1e6;
                        let is_repeat = workload.rows().map(|_| !self.sent.add(subject, &measured.item));
                        self.store(Record { is_repeat, ..measured.into_record(index, start_s, subject) }, tally)?;
                        (failures, succeeded) =
                            if error.is_some() { (failures + 1, succeeded) } else { (0, Instant::now()) };
                        if let Some(error) = error.filter(|_| failures >= HOPELESS_FAILURES + 2 * clients)
                            && (is_lasting(&error) || is_refusal(&error) || succeeded.elapsed() > HOPELESS_AFTER)
                        {
                            return Ok(Some(format!("{failures} requests in a row failed: {error}")));
                        }
                    }
                }
            }
            self.folder.flush()?;
            self.folder.manifest.runs[index].busy_share =
                (busy.as_secs_f64() / began.elapsed().as_secs_f64().max(1.0) * 1e3).round() / 1e3;
            if self.is_interrupted.load(Ordering::Relaxed) {
                return Err(Error::Target(
                    "interrupted; the same command with --resume and -o, for its folder, goes on".to_owned(),
                ));
            }
            progress.show(tally);
        }
        Ok(None)
    }

    fn store(&mut self, record: Record, tally: &mut Tally) -> Result<(), Error> {
        let record = Record {
            message: record.message.map(|it| self.plan.scrubbed(it).chars().take(MESSAGE_CHARS).collect()),
            text: self.plan.scrubbed(record.text),
            ..record
        };
        tally.add(&record, &self.plan.budgets);
        self.has_results = true;
        self.folder.add(&record)
    }
}

fn new_run(subject: &Subject, workload: &Workload, load: Load) -> Run {
    let made = if let Prompts::Made { tokens, shared } = workload.prompts { Some((tokens, shared)) } else { None };
    Run {
        subject: subject.about.clone(),
        workload: workload.name.clone(),
        is_of_interest: workload.is_of_interest,
        load,
        // A request to embed or rerank counts the tokens of all its texts.
        prompt_tokens: made.map(|(tokens, _)| tokens).filter(|_| workload.work == Work::Generate),
        output_tokens: workload.output_tokens,
        shares_a_prefix: made.is_some_and(|(_, shared)| shared > 0),
        is_finished: false,
        window: [unix_time(); 2],
        planned_seconds: None,
        busy_share: 0.0,
        variant: None,
        endpoint_metrics: None,
        notes: Vec::new(),
    }
}
