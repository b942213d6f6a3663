//! A resident thread pool for jobs that last microseconds.
//!
//! Each thread gets a contiguous share of a job's tasks, so it reads memory in order and can
//! prefetch across tasks. One that finishes early takes tasks from the far end of the others'
//! shares. A job ends when its tasks are done, so a descheduled worker holds nobody up.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr, slice};

/// A worker spins this long before it sleeps. That is longer than the gap between two steps of a busy engine, and too
/// short for an idle one to notice.
const SPIN_TIME: Duration = Duration::from_millis(1);
const SPINS_BEFORE_YIELD: usize = 256;

/// A job is called with a thread's index and a task's.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

/// The unclaimed tasks of one thread: the first in the low half, the end in the high half.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn assign(&self, tasks: Range<usize>) {
        self.0.store(tasks.start as u64 | (tasks.end as u64) << 32, Release);
    }

    fn claim(&self, from_front: bool) -> Option<usize> {
        let shrink = |both: u64| {
            ((both as u32) < (both >> 32) as u32).then(|| if from_front { both + 1 } else { both - (1 << 32) })
        };
        let before = self.0.fetch_update(AcqRel, Acquire, shrink).ok()?;
        Some(if from_front { before as u32 } else { (before >> 32) as u32 - 1 } as usize)
    }
}

#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    shares: Vec<OwnCacheLine<Share>>,
    unfinished: OwnCacheLine<AtomicUsize>,
    jobs_started: OwnCacheLine<AtomicUsize>,
    started: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Shared {
    fn work(&self, thread: usize) {
        let threads = self.shares.len();
        let mut finished = 0;
        for owner in (thread..threads).chain(0..thread) {
            while let Some(task) = self.shares[owner].0.claim(owner == thread) {
                // SAFETY: `run` publishes the job before its tasks, and does not return while a
                // claimed task is unfinished.
                let job = unsafe { *self.job.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| job(thread, task))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }

    fn serve(&self, thread: usize) {
        self.started.fetch_add(1, Release);
        let mut seen = 0;
        while !self.closed.load(Acquire) {
            let is_new = || self.jobs_started.0.load(SeqCst) != seen;
            let idle_since = Instant::now();
            while !spin_for(is_new) && idle_since.elapsed() < SPIN_TIME {}
            if !is_new() {
                self.sleepers.fetch_add(1, SeqCst);
                while !is_new() && !self.closed.load(Acquire) {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
            seen = self.jobs_started.0.load(SeqCst);
            self.work(thread);
        }
    }
}

/// Spins briefly, then offers the core to whoever is waiting for it. Says whether `ready` came true.
fn spin_for(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BEFORE_YIELD {
        if ready() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

/// Clones of a pool share its threads, and a lock lets one job run at a time.
#[derive(Clone)]
pub(crate) struct Pool(Arc<Threads>);

struct Threads {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    job_lock: Mutex<()>,
}

impl Pool {
    /// The thread that calls `run` counts as the first of `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let shares = (0..threads.max(1)).map(|_| OwnCacheLine::default()).collect();
        let shared = Arc::new(Shared { shares, ..Shared::default() });
        let mut pool = Threads { shared, workers: Vec::new(), job_lock: Mutex::default() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("compute-{index}")).spawn(move || shared.serve(index))?);
        }
        // A thread allocates as it starts, which would otherwise fall into the first step.
        while pool.shared.started.load(Acquire) < pool.workers.len() {
            thread::yield_now();
        }
        Ok(Self(Arc::new(pool)))
    }

    pub fn threads(&self) -> usize {
        self.0.shared.shares.len()
    }

    /// Calls `task` once with each index below `tasks`.
    pub fn run(&mut self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.run_job(tasks, &|_, index| task(index));
    }

    /// Like `run`, and lends each thread its own element of `scratch`.
    pub fn run_with<T: Send>(&mut self, scratch: &mut [T], tasks: usize, task: impl Fn(&mut T, usize) + Sync) {
        let scratch = Disjoint::new(scratch);
        // SAFETY: a thread runs one task at a time, and no two threads have the same index.
        self.run_job(tasks, &|thread, index| task(&mut unsafe { scratch.slice(thread..thread + 1) }[0], index));
    }

    /// Like `run_with`, with fresh scratch. After a failure, tasks that have not begun are skipped.
    pub fn try_run<T: Default + Send, E: Send + Sync>(
        &mut self,
        tasks: usize,
        task: impl Fn(&mut T, usize) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let failure = OnceLock::new();
        let mut scratch = Vec::from_iter((0..self.threads()).map(|_| T::default()));
        self.run_with(&mut scratch, tasks, |scratch, index| {
            if failure.get().is_none()
                && let Err(error) = task(scratch, index)
            {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn run_job(&mut self, tasks: usize, job: Job<'_>) {
        let shared = &*self.0.shared;
        let threads = self.threads();
        if tasks <= 1 || threads == 1 {
            return (0..tasks).for_each(|index| job(0, index));
        }
        assert!(u32::try_from(tasks).is_ok());
        let _guard = self.0.job_lock.lock().unwrap_or_else(PoisonError::into_inner);
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        for (thread, share) in shared.shares.iter().enumerate() {
            share.0.assign((tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads));
        }
        shared.jobs_started.0.fetch_add(1, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.0.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work(0);
        while !spin_for(|| shared.unfinished.0.load(Acquire) == 0) {}
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            panic!("a compute task panicked");
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            _ = worker.join();
        }
    }
}

/// A slice that the tasks of one job write to, each in its own part.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands parts of the slice to other threads.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(whole: &'a mut [T]) -> Self {
        Self { start: whole.as_mut_ptr(), len: whole.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live slice from this value overlaps `range`.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds as just checked, and unshared as the caller promises.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Lends a part that several tasks may read.
    ///
    /// # Safety
    /// No live slice from [`Disjoint::slice`] overlaps `range`.
    #[inline(always)]
    pub unsafe fn shared(&self, range: Range<usize>) -> &'a [T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds as just checked, and not written as the caller promises.
        unsafe { slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_every_task_once_with_more_threads_than_cores() {
        let mut pool = Pool::new(7).unwrap();
        for tasks in (0..40).cycle().take(2000) {
            let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, |task| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn idle_workers_sleep_and_wake_again() {
        let mut pool = Pool::new(3).unwrap();
        while pool.0.shared.sleepers.load(SeqCst) < 2 {
            thread::yield_now();
        }
        // Passes only if all three threads are in a task at once.
        let barrier = std::sync::Barrier::new(3);
        pool.run(3, |_| _ = barrier.wait());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 7)))).is_err());
        let mut totals = [0, 0];
        pool.run_with(&mut totals, 8, |total, task| *total += task);
        assert_eq!(totals[0] + totals[1], 28);
    }
}
