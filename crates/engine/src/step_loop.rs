//! The engine's thread, which is also the first compute thread.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tailrace_core::{Error, ErrorKind, Stats};
use tailrace_model::{Backend, Batch};

use crate::Options;
use crate::scheduler::{Scheduler, Sequence};

/// How often to look whether a stalled client has begun to read again.
const STALL_POLL: Duration = Duration::from_millis(5);

pub(crate) struct StepLoop {
    arrivals: Sender<Sequence>,
    stats: Arc<Mutex<Stats>>,
    thread: JoinHandle<()>,
}

fn run(mut backend: Box<dyn Backend>, mut scheduler: Scheduler, arrivals: &Receiver<Sequence>, stats: &Mutex<Stats>) {
    let mut batch = Batch::new(backend.capacity());
    loop {
        arrivals.try_iter().for_each(|sequence| scheduler.add(sequence));
        scheduler.schedule(Instant::now(), &mut batch);
        *stats.lock().unwrap_or_else(PoisonError::into_inner) = scheduler.stats();

        if !batch.tokens().is_empty() {
            backend.step(&batch, &mut |row, output| scheduler.accept(row, output));
            scheduler.finish_step();
        } else if scheduler.is_idle() {
            let Ok(sequence) = arrivals.recv() else { return };
            scheduler.add(sequence);
        } else {
            match arrivals.recv_timeout(STALL_POLL) {
                Ok(sequence) => scheduler.add(sequence),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => thread::sleep(STALL_POLL),
            }
        }
    }
}

impl StepLoop {
    pub fn spawn(backend: Box<dyn Backend>, end_ids: Vec<u32>, options: &Options) -> std::io::Result<Self> {
        let scheduler = Scheduler::new(backend.capacity(), end_ids, options);
        let (arrivals, receiver) = mpsc::channel();
        let stats = Arc::new(Mutex::new(scheduler.stats()));
        let shared = Arc::clone(&stats);
        let thread = thread::Builder::new()
            .name("engine".to_owned())
            .spawn(move || run(backend, scheduler, &receiver, &shared))?;
        Ok(Self { arrivals, stats, thread })
    }

    pub fn submit(&self, sequence: Sequence) -> Result<(), Error> {
        self.arrivals.send(sequence).map_err(|_| stopped())
    }

    pub fn stats(&self) -> Result<Stats, Error> {
        match self.thread.is_finished() {
            true => Err(stopped()),
            false => Ok(*self.stats.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has stopped after an internal error; restart the server")
}
