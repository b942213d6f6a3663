//! Drives the engine step by step against a scripted back end, in simulated time.

mod background;
mod caching;
mod fairness;
mod random;
mod speculation;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tailrace_backend::{
    BLOCK_TOKENS, Backend, Batch, BuiltinDrafter, CacheCapacity, Capacity, DrafterKind, Error, Placement, Sink,
    window_span,
};
use tailrace_core::{Prompt, Request};

use crate::Options;
use crate::admission::Admission;
use crate::cache::{Landmarks, PrefixChain, PrefixExtras};
use crate::sampling::{Sampler, SamplerScratch};
use crate::scheduler::Ticket;
use crate::sequence::{Goal, Sequence};
use crate::speculation::Speculation;
use crate::step::Stepper;
use crate::tenant::Tenant;
use crate::testing::{Scripted, VOCAB_SIZE, capacity, with_logits};
use crate::update::{Update, Updates};

const END: u32 = 0;
const STEP_TIME: Duration = Duration::from_millis(100);

/// From a sequence to its next token.
type Script = fn(&[u32]) -> u32;

/// Depends on every token of the past.
fn scramble(past: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    past.hash(&mut hasher);
    (hasher.finish() % VOCAB_SIZE as u64) as u32
}

/// Mostly repeats itself, so that lookups are often right and often wrong.
fn next_token(past: &[u32]) -> u32 {
    let repeated = past.len().checked_sub(7).filter(|_| scramble(past) > 3);
    repeated.map_or_else(|| scramble(&past[1..]), |at| past[at])
}

/// Agrees with `next_token` three times in four.
fn near_miss(past: &[u32]) -> u32 {
    next_token(past) ^ u32::from(scramble(past).is_multiple_of(4))
}

type Clock = Arc<Mutex<Instant>>;

/// A step takes `STEP_TIME` for every 1,000 bytes of weights, and a fifth of that for each row after the first. A
/// prompt's rows take longer the further they are into it.
struct Timed {
    backend: Box<dyn Backend>,
    clock: Clock,
}

impl Timed {
    fn pass_time(&self, batch: &Batch, weight_bytes: usize) {
        let break_even = self.capacity().attention_break_even as f32;
        let work = batch.segments().iter().map(|it| it.rows.len() as f32 * (1.0 + it.position as f32 / break_even));
        let share = weight_bytes as f32 / 1000.0;
        *self.clock.lock().unwrap() += STEP_TIME.mul_f32(share * (0.8 + 0.2 * work.sum::<f32>()));
    }
}

impl Backend for Timed {
    fn capacity(&self) -> &Capacity {
        self.backend.capacity()
    }

    fn placement(&self) -> Placement {
        self.backend.placement()
    }

    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        self.pass_time(batch, self.capacity().weight_bytes);
        self.backend.step(batch, sink)
    }

    fn draft(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), Error> {
        self.pass_time(batch, self.capacity().drafter.unwrap().weight_bytes);
        self.backend.draft(batch, sink)
    }
}

#[derive(Clone, Copy)]
enum Drafter {
    Off,
    Lookup,
    /// With its share of the model's cost.
    Model(Script, f32),
    Builtin(Script, f32),
}

struct World {
    stepper: Stepper,
    script: Script,
    clock: Clock,
    caches_prefixes: bool,
    num_requests: u64,
    /// The landmarks of the next prompt that is sent.
    landmarks: Landmarks,
}

struct Client {
    script: Script,
    prompt: Vec<u32>,
    max_len: usize,
    request: Request,
    updates: Updates,
    answer: Vec<u32>,
    cached_tokens: usize,
}

impl World {
    fn new(capacity: Capacity, options: &Options) -> Self {
        Self::with(capacity, options, next_token, Drafter::Off)
    }

    fn with(mut capacity: Capacity, options: &Options, script: Script, drafter: Drafter) -> Self {
        if let Drafter::Builtin(_, share) = drafter {
            capacity.drafter =
                Some(BuiltinDrafter { kind: DrafterKind::Copy, weight_bytes: (1000.0 * share) as usize });
        }
        let clock = Clock::new(Mutex::new(Instant::now()));
        let backend = |script: Script, share: f32| {
            let capacity = Capacity { weight_bytes: (1000.0 * share) as usize, ..capacity.clone() };
            let mut backend = Box::new(Scripted::new(capacity, move |past| {
                assert!(!past.contains(&u32::MAX), "a slot was read before it was written");
                Some(script(past))
            }));
            if let Drafter::Builtin(script, _) = drafter {
                backend.draft_script = script;
            }
            Box::new(Timed { backend, clock: Arc::clone(&clock) })
        };
        let speculation = match drafter {
            Drafter::Off => Speculation::Off,
            Drafter::Lookup => Speculation::Lookup,
            Drafter::Model(script, share) => Speculation::Draft(backend(script, share)),
            Drafter::Builtin(..) => Speculation::Builtin,
        };
        let stepper = Stepper::new(backend(script, 1.0), speculation, options.stall_limit);
        Self {
            stepper,
            script,
            clock,
            caches_prefixes: options.prefix_cache,
            num_requests: 0,
            landmarks: Landmarks::default(),
        }
    }

    fn now(&self) -> Instant {
        *self.clock.lock().unwrap()
    }

    fn send(&mut self, prompt: Vec<u32>, max_len: usize, adjust: impl FnOnce(&mut Request)) -> Client {
        self.send_many(1, prompt, max_len, adjust).remove(0)
    }

    /// Sends one request for `n` answers.
    fn send_many(
        &mut self,
        n: u64,
        prompt: Vec<u32>,
        max_len: usize,
        adjust: impl FnOnce(&mut Request),
    ) -> Vec<Client> {
        let mut request = Request::new(Prompt::Tokens(Vec::new()));
        request.ignore_eos = true;
        adjust(&mut request);
        self.num_requests += 1;
        let ticket = Ticket::new(self.num_requests, &request);
        let private_to = (!self.caches_prefixes).then_some(ticket.request);
        let extras = PrefixExtras { cache_salt: request.cache_salt.as_deref(), private_to, ..PrefixExtras::default() };
        let mut prefixes = PrefixChain::new((self.caches_prefixes || n > 1).then_some(extras), &prompt);
        prefixes.landmarks = std::mem::take(&mut self.landmarks);
        let answer = |index| {
            let mut request = request.clone();
            request.sampling.seed = request.sampling.seed.map(|seed| seed ^ index);
            let goal =
                Goal::Generate { sampler: Box::new(Sampler::new(&request, prompt.len(), &[END], None)), max_len };
            let permit = Admission::new(1).permit(Tenant::default()).unwrap();
            let (sequence, updates) = Sequence::new(&prompt, prefixes.clone(), goal, &request, permit);
            self.stepper.scheduler.add(sequence, ticket);
            let prompt = prompt.clone();
            Client { script: self.script, prompt, max_len, request, updates, answer: Vec::new(), cached_tokens: 0 }
        };
        (0..n).map(answer).collect()
    }

    fn step(&mut self) {
        if self.stepper.step(&|| *self.clock.lock().unwrap(), |_| ()).unwrap().is_none() {
            *self.clock.lock().unwrap() += STEP_TIME;
        }
    }

    /// Runs a request alone, and says how many of its prompt's tokens were cached.
    fn cached_tokens(&mut self, prompt: &[u32], new_tokens: usize) -> usize {
        let mut client = self.send(prompt.to_vec(), prompt.len() + new_tokens, |_| ());
        self.finish(&mut client);
        client.cached_tokens
    }

    /// Steps until `client` has its answer, and returns the number of steps.
    fn finish(&mut self, client: &mut Client) -> usize {
        let done = (1..10_000).find(|_| {
            self.step();
            client.read()
        });
        done.expect("the request starved")
    }

    #[track_caller]
    fn assert_empty(&mut self) {
        self.step();
        assert!(self.stepper.scheduler.is_idle());
        assert_eq!(self.stepper.scheduler.stats().kv_blocks_used, 0);
    }
}

impl Client {
    /// Says whether the answer is complete, and if so checks it.
    fn read(&mut self) -> bool {
        while let Ok(update) = self.updates.try_recv() {
            match update {
                Update::Prefilled { cached_tokens, scores, .. } => {
                    self.cached_tokens = cached_tokens;
                    let predicted = |at: usize| (self.script)(&self.prompt[..at]);
                    let expected: Vec<_> =
                        (1..self.prompt.len()).filter(|_| self.request.echo).map(predicted).collect();
                    assert_eq!(scores.iter().map(|score| score.top[0].0).collect::<Vec<_>>(), expected);
                }
                Update::Token { id, ending, .. } => {
                    self.answer.push(id);
                    if ending.is_some() {
                        assert_eq!(self.answer, self.answer_alone());
                        return true;
                    }
                }
                other => panic!("{other:?}"),
            }
        }
        false
    }

    /// The answer with no scheduler, no caches and no other request.
    fn answer_alone(&self) -> Vec<u32> {
        let mut tokens = self.prompt.clone();
        let mut scratch = SamplerScratch::new(VOCAB_SIZE);
        let mut sampler = Sampler::new(&self.request, tokens.len(), &[END], None);
        loop {
            let token =
                with_logits((self.script)(&tokens), |logits| sampler.sample(&mut scratch, logits, &tokens).unwrap());
            tokens.push(token);
            if tokens.len() == self.max_len || token == END && !self.request.ignore_eos {
                return tokens.split_off(self.prompt.len());
            }
        }
    }
}

/// A capacity with one more cache group.
fn with_group(mut capacity: Capacity, group: CacheCapacity) -> Capacity {
    capacity.caches.push(group);
    capacity
}
