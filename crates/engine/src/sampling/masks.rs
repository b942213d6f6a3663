//! Computes a grammar's next mask on a thread of its own, beside the forward pass that gives the logits for it. A
//! device that draws tokens needs the mask first, and so has more of these threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use llguidance::toktrie::SimpleVob;
use tailrace_backend::Capacity;
use tailrace_core::Error;

use crate::grammar::GrammarMatcher;

/// A sequence whose last mask took this long sits steps out until its next is ready, so that it holds nobody up.
const SLOW_MASK: Duration = Duration::from_millis(10);
/// There is a mask thread for so many compute threads.
const WORKERS_PER_THREAD: usize = 8;

/// The threads end when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct MaskThreads(mpsc::Sender<Weak<Shared>>);

/// One answer's grammar, and its next mask.
pub(crate) struct PrefetchedMatcher {
    shared: Arc<Shared>,
    threads: MaskThreads,
}

pub(crate) struct Mask {
    /// There is a bit for each token.
    pub allowed: SimpleVob,
    /// The model is still reasoning, so nothing should end its answer.
    pub awaits_answer: bool,
}

struct Shared {
    state: Mutex<State>,
    /// A mask has been asked for, and is not ready.
    is_pending: AtomicBool,
    is_slow: AtomicBool,
}

#[derive(Clone)]
struct State {
    matcher: GrammarMatcher,
    next_mask: Option<Result<SimpleVob, Error>>,
}

impl MaskThreads {
    pub fn spawn(capacity: &Capacity) -> io::Result<Self> {
        // A device that draws needs its masks before its step, and leaves the compute threads idle.
        let count =
            if capacity.draws_tokens { capacity.workers } else { capacity.workers.div_ceil(WORKERS_PER_THREAD) };
        let (sender, receiver) = mpsc::channel::<Weak<Shared>>();
        let receiver = Arc::new(Mutex::new(receiver));
        for index in 0..count {
            let receiver = Arc::clone(&receiver);
            let next_job = move || receiver.lock().ok()?.recv().ok();
            thread::Builder::new().name(format!("mask-{index}")).spawn(move || {
                // An answer that has ended meanwhile needs no mask.
                for shared in std::iter::from_fn(next_job).filter_map(|job| job.upgrade()) {
                    shared.compute_ahead();
                }
            })?;
        }
        Ok(Self(sender))
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn compute_ahead(&self) {
        let mut state = self.state();
        if state.next_mask.is_none() && !state.matcher.depends_on_logits() {
            let mask = catch_unwind(AssertUnwindSafe(|| self.timed(|| state.matcher.allowed(|| 0))));
            state.next_mask = Some(mask.unwrap_or_else(|_| Err(Error::bug())));
        }
        self.is_pending.store(false, Release);
    }

    fn timed<T>(&self, compute: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let mask = compute();
        self.is_slow.store(began.elapsed() >= SLOW_MASK, Relaxed);
        mask
    }
}

impl PrefetchedMatcher {
    /// Computes the first mask here, so that the forks for a request's answers all have it.
    pub fn new(matcher: GrammarMatcher, threads: MaskThreads) -> Self {
        let matcher = Self::with_state(State { matcher, next_mask: None }, false, threads);
        matcher.shared.compute_ahead();
        matcher
    }

    /// A matcher for another answer, at the same place in the same compiled grammar.
    pub fn fork(&self) -> Self {
        Self::with_state(self.shared.state().clone(), self.is_slow(), self.threads.clone())
    }

    fn with_state(state: State, is_slow: bool, threads: MaskThreads) -> Self {
        let shared = Shared { state: Mutex::new(state), is_pending: false.into(), is_slow: is_slow.into() };
        Self { shared: Arc::new(shared), threads }
    }

    pub fn is_slow(&self) -> bool {
        self.shared.is_slow.load(Relaxed)
    }

    pub fn is_pending(&self) -> bool {
        self.shared.is_pending.load(Acquire)
    }

    pub fn depends_on_logits(&self) -> bool {
        self.shared.state().matcher.depends_on_logits()
    }

    pub fn prefetch(&self) {
        if !self.shared.is_pending.swap(true, Acquire) && self.threads.0.send(Arc::downgrade(&self.shared)).is_err() {
            self.shared.is_pending.store(false, Release);
        }
    }

    /// The next token's mask. If no thread has begun it, it is computed here. See [`GrammarMatcher::allowed`].
    pub fn mask(&mut self, likeliest: impl FnOnce() -> u32) -> Result<Mask, Error> {
        let mut state = self.shared.state();
        let allowed = match state.next_mask.take() {
            Some(mask) => mask?,
            None => self.shared.timed(|| state.matcher.allowed(likeliest))?,
        };
        Ok(Mask { allowed, awaits_answer: state.matcher.awaits_answer() })
    }

    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        let mut state = self.shared.state();
        // A thread that came late may have computed the mask for this very token again.
        state.next_mask = None;
        state.matcher.accept(token)
    }
}
