//! Carries out a plan: opens or resumes its folder, and chooses each next run.

mod one_run;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::runtime::Handle;

use crate::figures::Figures;
use crate::folder::{FORMAT_VERSION, Folder, Manifest};
use crate::plan::MAX_OPEN;
use crate::prompts::SentPrompts;
use crate::search::next_load;
use crate::tally::Tally;
use crate::warmup::Warm;
use crate::{Budgets, Error, Load, Plan, Subject, cloudwatch};

pub struct Ending {
    /// Whether the folder has any.
    pub has_results: bool,
    pub error: Option<Error>,
}

/// It blocks, and uses the runtime for the requests. `note` gets a line for each run.
pub fn run(plan: &Plan, path: &Path, resumes: bool, runtime: &Handle, note: fn(&str)) -> Result<Ending, Error> {
    let manifest = Manifest {
        version: FORMAT_VERSION,
        title: plan.title.clone(),
        digest: plan.digest(),
        // An endpoint's prefix cache may still hold the prompts of an earlier benchmark.
        seed: Some(plan.seed.unwrap_or_else(|| fastrand::u32(..).into())),
        budgets: plan.budgets,
        traffic: plan.traffic,
        is_search: plan.searches,
        exports: plan.exports.clone(),
        is_complete: false,
        runs: Vec::new(),
    };
    let mut earlier = BTreeMap::<_, Tally>::new();
    let mut folder = Folder::open(path, manifest, resumes, |record| {
        earlier.entry(record.run).or_default().add(&record, &plan.budgets)
    })?;
    let seed = folder.manifest.seed.or(plan.seed).unwrap_or(0);
    if plan.seed.is_some_and(|given| given != seed) {
        let shown = path.display();
        return Err(Error::Input(format!("{shown} has the results of another benchmark; leave out --seed")));
    }
    for run in &mut folder.manifest.runs {
        if let Some(subject) = plan.subjects.iter().find(|subject| subject.about.name == run.subject.name) {
            run.subject.resume_as(&subject.about)?;
        }
    }
    let mut session = Session {
        plan,
        seed,
        sent: SentPrompts::default(),
        folder,
        runtime,
        note,
        has_results: !earlier.is_empty(),
        earlier,
        ended: Vec::new(),
        is_interrupted: Arc::default(),
    };
    let error = session.run_all().err();
    if session.has_results {
        session.folder.save()?;
    }
    Ok(Ending { has_results: session.has_results, error })
}

struct Session<'a> {
    plan: &'a Plan,
    /// Of the made prompts.
    seed: u64,
    sent: SentPrompts,
    folder: Folder,
    runtime: &'a Handle,
    note: fn(&str),
    /// From before it was resumed, by run.
    earlier: BTreeMap<usize, Tally>,
    /// For each run that is over, its subject and its requests.
    ended: Vec<(&'a Subject, u64)>,
    has_results: bool,
    is_interrupted: Arc<AtomicBool>,
}

impl<'a> Session<'a> {
    fn run_all(&mut self) -> Result<(), Error> {
        let is_interrupted = Arc::clone(&self.is_interrupted);
        self.runtime.spawn(async move {
            while tokio::signal::ctrl_c().await.is_ok() {
                // A second one does not wait for a model that is loading, or a warm-up that hangs.
                if is_interrupted.swap(true, Ordering::Relaxed) {
                    std::process::exit(130);
                }
            }
        });
        // A dead endpoint is found before an hour is spent on the others.
        let is_fresh = self.folder.manifest.runs.is_empty();
        let early = self.plan.subjects.iter();
        let early = early.map(|subject| (subject.is_remote && is_fresh).then(|| self.warm_up(subject)).transpose());
        let early: Vec<_> = early.collect::<Result<_, _>>()?;
        for (subject, mut warm) in self.plan.subjects.iter().zip(early) {
            if let Some(first) = subject.workloads.first() {
                self.sent.add_numbers(subject, first, -(self.plan.warmup as i64)..0);
            }
            let mut first_number = 0;
            for workload in &subject.workloads {
                // Made prompts never repeat, and each dataset is read from its start.
                first_number = if workload.rows().is_some() { 0 } else { first_number };
                let mut tried = Vec::new();
                while let Some(load) = self.next_load(subject, &tried) {
                    let (run, tally) = self.run_one(subject, &mut warm, workload, load, first_number)?;
                    let aim = Budgets { cost_per_10k: None, ..self.plan.budgets };
                    tried.push((load, Figures::new(&run, &tally, &aim, None).is_within_budgets));
                    first_number += tally.requests as i64;
                    self.ended.push((subject, tally.requests));
                }
            }
        }
        self.folder.manifest.is_complete = true;
        // The wait for CloudWatch is long, and a kill during it must not make the benchmark look unfinished.
        self.folder.save()?;
        let runs = &mut self.folder.manifest.runs;
        self.runtime.block_on(cloudwatch::add_metrics(runs, &self.ended, &self.is_interrupted, self.note));
        Ok(())
    }

    /// Two remote targets may be one server with one prefix cache, so each gets made prompts of its own.
    fn seed_of(&self, subject: &Subject) -> u64 {
        let mut remote = self.plan.subjects.iter().filter(|other| other.is_remote);
        let place = remote.position(|other| std::ptr::eq(other, subject)).unwrap_or(0);
        self.seed ^ (place as u64) << 40
    }

    fn warm_up(&self, subject: &Subject) -> Result<Warm, Error> {
        Warm::up(subject, self.plan, self.seed_of(subject), self.runtime)
    }

    fn next_load(&self, subject: &Subject, tried: &[(Load, bool)]) -> Option<Load> {
        if !self.plan.searches {
            return subject.loads.get(tried.len()).copied();
        }
        let start = *subject.loads.first()?;
        // More clients than requests would be the same run again.
        let most = subject.length.requests.filter(|_| start.clients().is_some()).unwrap_or(u64::MAX);
        next_load(start, tried, most.min(MAX_OPEN.into()) as f64)
    }
}
