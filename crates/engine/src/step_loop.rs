//! The engine's thread, which is also the first compute thread.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tailrace_core::{Error, Stats};

use crate::scheduler::{Scheduler, Ticket};
use crate::sequence::Sequence;
use crate::step::Stepper;
use crate::step_lock::StepLock;
use crate::update::engine_stopped;
use crate::watchdog::Watchdog;

/// How often to look whether a paused sequence can go on.
const PAUSE_POLL: Duration = Duration::from_millis(2);

/// Sequences that reach the scheduler together.
pub(crate) struct Arrival {
    pub sequences: Vec<Sequence>,
    pub ticket: Ticket,
    /// They wait in a line, which takes one place in the queue.
    pub is_line: bool,
}

pub(crate) struct StepLoop {
    arrivals: Sender<Arrival>,
    shared: Arc<Shared>,
    /// The thread ends early only if its device fails, or it panics.
    thread: JoinHandle<()>,
}

struct Shared {
    stats: Mutex<Stats>,
    watchdog: Watchdog,
    failed_graph_captures: Arc<AtomicUsize>,
}

impl StepLoop {
    pub fn spawn(
        stepper: Stepper,
        step_lock: StepLock,
        watchdog: Watchdog,
        failed_graph_captures: Arc<AtomicUsize>,
    ) -> io::Result<Self> {
        let (arrivals, receiver) = mpsc::channel();
        let shared = Arc::new(Shared { stats: Mutex::new(stepper.scheduler.stats()), watchdog, failed_graph_captures });
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new().name("engine".to_owned()).spawn(move || {
            if let Err(error) = run(stepper, &step_lock, &receiver, &own) {
                own.watchdog.record_failure(&error);
            }
        })?;
        Ok(Self { arrivals, shared, thread })
    }

    pub fn submit(&self, arrival: Arrival) -> Result<(), Error> {
        self.arrivals.send(arrival).map_err(|_| engine_stopped())
    }

    pub fn stats(&self) -> Result<Stats, Error> {
        let has_ended = self.thread.is_finished();
        self.shared.watchdog.check()?;
        if has_ended { Err(engine_stopped()) } else { Ok(*self.shared.stats()) }
    }
}

impl Shared {
    fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn publish_load(&self, scheduler: &Scheduler) {
        let mut load = scheduler.stats();
        let mut stats = self.stats();
        load.steps = stats.steps;
        *stats = load;
    }

    fn count_step(&self, total: Duration, forward: Duration) {
        let steps = &mut self.stats().steps;
        steps.count += 1;
        steps.failed_graph_captures = self.failed_graph_captures.load(Ordering::Relaxed);
        steps.time += total;
        steps.serial_time += total.saturating_sub(forward);
    }
}

fn run(
    mut stepper: Stepper,
    step_lock: &StepLock,
    arrivals: &Receiver<Arrival>,
    shared: &Shared,
) -> Result<(), tailrace_backend::Error> {
    let add = |scheduler: &mut Scheduler, Arrival { sequences, ticket, is_line }| match is_line {
        true => scheduler.add_line(sequences.into(), ticket),
        false => sequences.into_iter().for_each(|sequence| scheduler.add(sequence, ticket)),
    };
    let mut live_claim = None;
    loop {
        let guard = step_lock.lock();
        drop(live_claim);
        stepper.scheduler.is_live_elsewhere = step_lock.is_claimed();
        let began = Instant::now();
        arrivals.try_iter().for_each(|arrival| add(&mut stepper.scheduler, arrival));
        let forward =
            shared.watchdog.time(|| stepper.step(&Instant::now, |scheduler| shared.publish_load(scheduler)))?;
        if let Some(forward) = forward {
            shared.count_step(began.elapsed(), forward);
        }
        // The watchdog does not time the tower, whose blocks take as long as a picture is large.
        let has_encoded = stepper.encode();
        live_claim = stepper.scheduler.has_live().then(|| step_lock.claim_live());
        drop(guard);
        if forward.is_some() || has_encoded {
            continue;
        }
        if stepper.scheduler.is_idle() {
            let Ok(arrival) = arrivals.recv() else { return Ok(()) };
            add(&mut stepper.scheduler, arrival);
        } else {
            match arrivals.recv_timeout(PAUSE_POLL) {
                Ok(arrival) => add(&mut stepper.scheduler, arrival),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => thread::sleep(PAUSE_POLL),
            }
        }
    }
}
