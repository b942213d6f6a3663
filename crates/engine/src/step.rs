//! One step of the engine: schedule, run, apply. Start reading here.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tailrace_backend::{Backend, Batch, Error};
use tailrace_core::ErrorKind;

use crate::images::Encoder;
use crate::sampling::SamplerScratch;
use crate::scheduler::Scheduler;
use crate::speculation::{Speculation, Speculator};

/// The stepper is told the time, so that tests can run it in simulated time.
pub(crate) type Clock<'a> = &'a dyn Fn() -> Instant;

/// All that a step needs.
pub(crate) struct Stepper {
    pub scheduler: Scheduler,
    pub encoder: Option<Encoder>,
    backend: Box<dyn Backend>,
    speculator: Option<Speculator>,
    batch: Batch,
    /// Each of the back end's workers has its own scratch.
    scratch: Vec<Mutex<SamplerScratch>>,
    /// How many sequences speculation was offered in this step, if it was asked.
    num_speculating: Option<usize>,
}

impl Stepper {
    pub fn new(backend: Box<dyn Backend>, speculation: Speculation, stall_limit: Duration) -> Self {
        let capacity = backend.capacity();
        Self {
            scheduler: Scheduler::new(capacity, speculation.draft_capacity(), stall_limit),
            speculator: Speculator::new(speculation, capacity),
            batch: Batch::new(capacity),
            scratch: (0..capacity.workers).map(|_| Mutex::new(SamplerScratch::new(capacity.vocab_size))).collect(),
            num_speculating: None,
            encoder: None,
            backend,
        }
    }

    /// Returns the time of the forward pass and its sampling, or `None` if there was nothing to run. `on_scheduled` sees
    /// the scheduler before the long part.
    pub fn step(&mut self, clock: Clock<'_>, on_scheduled: impl FnOnce(&Scheduler)) -> Result<Option<Duration>, Error> {
        self.schedule(clock)?;
        on_scheduled(&self.scheduler);
        let Some(took) = self.run(clock)? else { return Ok(None) };
        self.apply(took);
        Ok(Some(took))
    }

    /// Runs the vision tower for a moment, if a sequence waits for it, and says whether one did. The tower finishes a
    /// tile before it starts another, and serves the oldest sequence first.
    pub fn encode(&mut self) -> bool {
        let Some(encoder) = &mut self.encoder else { return false };
        // A background tile keeps its progress while live steps run.
        if !self.scheduler.all_running().filter_map(|it| it.unencoded_tile()).any(|tile| encoder.is_encoding(tile)) {
            encoder.abandon();
        }
        let waiting =
            self.scheduler.running().filter_map(|sequence| Some((sequence.unencoded_tile()?.clone(), sequence)));
        let Some((tile, sequence)) = waiting.min_by_key(|(tile, _)| !encoder.is_encoding(tile)) else { return false };
        sequence.isolated(|sequence| {
            if let Err(cause) = encoder.advance(&tile, sequence.adapter_weights()) {
                sequence.fail(tailrace_core::Error::new(
                    ErrorKind::Failed,
                    format!("a picture cannot be encoded: {cause}"),
                ));
            }
        });
        true
    }

    /// Chooses the step's rows. If it only decodes, speculation may add draft tokens, or background work its rows.
    fn schedule(&mut self, clock: Clock<'_>) -> Result<(), Error> {
        self.scheduler.schedule(clock());
        self.num_speculating = None;
        if let Some((speculator, (running, caches))) = self.speculator.as_mut().zip(self.scheduler.only_decoding()) {
            self.num_speculating = Some(running.len());
            let decoding = running.into_iter().map(|running| (running.id, &mut running.sequence));
            speculator.propose(decoding, &mut *self.backend, caches, clock)?;
        }
        if self.scheduler.fill_spare_time() {
            // This step's time says nothing of what draft tokens cost.
            self.num_speculating = None;
        }
        Ok(())
    }

    /// Runs the forward pass. Unless the device draws its token, each sequence then samples in a task of its own, on the
    /// compute threads.
    fn run(&mut self, clock: Clock<'_>) -> Result<Option<Duration>, Error> {
        let Self { scheduler, backend, batch, scratch, .. } = self;
        // No two workers have the same sequence or the same scratch, so these locks never wait.
        let sequences = Vec::from_iter(scheduler.fill(batch, backend.capacity()).map(Mutex::new));
        if sequences.is_empty() {
            return Ok(None);
        }
        let segments = batch.segments();
        let began = clock();
        backend.step(batch, &|worker, row, output| {
            let index = batch.segment_of(row);
            let position = segments[index].position + row - segments[index].rows.start;
            let mut scratch = scratch[worker].lock().unwrap_or_else(PoisonError::into_inner);
            let mut sequence = sequences[index].lock().unwrap_or_else(PoisonError::into_inner);
            sequence.isolated(|sequence| sequence.accept(position, output, &mut scratch));
        })?;
        Ok(Some(clock() - began))
    }

    /// Commits the accepted tokens to the caches, and learns from the step's time.
    fn apply(&mut self, took: Duration) {
        self.scheduler.finish_step(took);
        if let Some((speculator, sequences)) = self.speculator.as_mut().zip(self.num_speculating) {
            speculator.observe(sequences, self.batch.tokens().len(), took);
        }
    }
}
