//! Notices that the engine's thread is stuck in a step, or that its device has failed.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tailrace_core::{Error, ErrorKind};

/// Unless told otherwise, a step is stuck after the longest of these: a time, a time for each GiB of weights, which is
/// ample for a prompt on one slow core, and a multiple of the slowest step so far.
const LEAST_TIMEOUT: Duration = Duration::from_secs(60);
const TIMEOUT_PER_GIB: Duration = Duration::from_secs(20);
const SLOWEST_STEPS: u32 = 20;
/// A step that took longer than this was suspended, and says nothing about the next.
const SLOWEST_STEP: Duration = Duration::from_secs(180);

pub(crate) struct Watchdog {
    is_timeout_fixed: bool,
    state: Mutex<State>,
}

struct State {
    step_began: Option<Instant>,
    timeout: Duration,
    failure: Option<String>,
}

impl Watchdog {
    pub fn new(fixed_timeout: Option<Duration>, weight_bytes: usize) -> Self {
        let by_size = TIMEOUT_PER_GIB.mul_f64(weight_bytes as f64 / f64::from(1 << 30));
        let timeout = fixed_timeout.unwrap_or(by_size.max(LEAST_TIMEOUT));
        let state = Mutex::new(State { step_began: None, timeout, failure: None });
        Self { is_timeout_fixed: fixed_timeout.is_some(), state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn time<T>(&self, step: impl FnOnce() -> T) -> T {
        let began = *self.state().step_began.insert(Instant::now());
        let result = step();
        let took = began.elapsed();
        let mut state = self.state();
        state.step_began = None;
        if !self.is_timeout_fixed && took < state.timeout.min(SLOWEST_STEP) {
            state.timeout = state.timeout.max(SLOWEST_STEPS * took);
        }
        result
    }

    pub fn record_failure(&self, cause: &tailrace_backend::Error) {
        self.state().failure = Some(cause.to_string());
    }

    pub fn check(&self) -> Result<(), Error> {
        let State { step_began, timeout, failure } = &*self.state();
        let problem = match failure {
            Some(cause) => format!("the engine has stopped: {cause}"),
            None if step_began.is_some_and(|began| began.elapsed() > *timeout) => format!(
                "the engine is stuck: a step has taken over {timeout:.0?}; if that is normal here, raise --step-timeout"
            ),
            None => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unavailable, problem))
    }
}
