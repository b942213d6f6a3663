//! Drives the scheduler step by step against a scripted back end, in simulated time.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use tailrace_core::{Prompt, Request};
use tailrace_model::{BLOCK_TOKENS, Backend};

use super::*;
use crate::admission::Places;
use crate::testing::{Scripted, VOCAB_SIZE, capacity, with_logits};

const END: u32 = 0;
const STEP_TIME: Duration = Duration::from_millis(100);

/// Depends on every token of the past.
fn next_token(past: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    past.hash(&mut hasher);
    (hasher.finish() % VOCAB_SIZE as u64) as u32
}

struct World {
    scheduler: Scheduler,
    backend: Box<dyn Backend>,
    batch: Batch,
    now: Instant,
}

struct Client {
    prompt: Vec<u32>,
    max_len: usize,
    request: Request,
    updates: Updates,
    answer: Vec<u32>,
    cached_tokens: usize,
}

impl World {
    fn new(capacity: Capacity, options: &Options) -> Self {
        Self {
            scheduler: Scheduler::new(capacity, vec![END], options),
            backend: Box::new(Scripted::new(capacity, |past| Some(next_token(past)))),
            batch: Batch::new(capacity),
            now: Instant::now(),
        }
    }

    fn send(&mut self, prompt: Vec<u32>, max_len: usize, adjust: impl FnOnce(&mut Request)) -> Client {
        let mut request = Request::new(Prompt::Tokens(Vec::new()));
        request.ignore_eos = true;
        adjust(&mut request);
        let (sequence, updates) = Sequence::new(&prompt, max_len, &request, Places::new(1).take().unwrap());
        self.scheduler.add(sequence);
        Client { prompt, max_len, request, updates, answer: Vec::new(), cached_tokens: 0 }
    }

    fn step(&mut self) {
        self.now += STEP_TIME;
        self.scheduler.schedule(self.now, &mut self.batch);
        self.backend.step(&self.batch, &mut |row, output| self.scheduler.accept(row, output));
        self.scheduler.finish_step();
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
        assert!(self.scheduler.is_idle());
        assert_eq!(self.scheduler.stats().kv_blocks_used, 0);
    }
}

impl Client {
    /// Says whether the answer is complete, and if so checks it.
    fn read(&mut self) -> bool {
        while let Ok(update) = self.updates.try_recv() {
            match update {
                Update::Prefilled { cached_tokens, scores } => {
                    self.cached_tokens = cached_tokens;
                    let predicted = |at: usize| next_token(&self.prompt[..at]);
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
                Update::Failed(error) => panic!("{error}"),
            }
        }
        false
    }

    /// The answer with no scheduler, no blocks and no company.
    fn answer_alone(&self) -> Vec<u32> {
        let (mut tokens, mut sampler) = (self.prompt.clone(), Sampler::new(VOCAB_SIZE));
        loop {
            let token = with_logits(next_token(&tokens), |logits| {
                sampler.sample(logits, &self.request.sampling, tokens.len() - 1)
            });
            tokens.push(token);
            if tokens.len() == self.max_len || token == END && !self.request.ignore_eos {
                return tokens.split_off(self.prompt.len());
            }
        }
    }
}

#[test]
fn every_answer_is_that_of_its_request_alone_and_no_block_leaks() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let capacity = capacity(rng.usize(2..14), rng.usize(1..9));
        let limit = capacity.kv_blocks * BLOCK_TOKENS;
        let mut world = World::new(capacity, &Options { prefix_cache: seed % 4 != 0, ..Options::default() });
        let stems: [Vec<u32>; 2] = [(); 2].map(|()| (0..limit).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect());
        let (mut clients, mut unsent) = (Vec::new(), 40);
        for step in 0.. {
            assert!(step < 20_000, "a request starved with seed {seed}");
            while unsent > 0 && rng.usize(..4) == 0 {
                unsent -= 1;
                let len = rng.usize(1..limit.min(100));
                let mut prompt = stems[rng.usize(..2)][..rng.usize(..=len)].to_vec();
                prompt.resize_with(len, || rng.u32(..VOCAB_SIZE as u32));
                clients.push(world.send(prompt, rng.usize(len + 1..=limit), |request| {
                    (request.ignore_eos, request.echo) = (rng.bool(), rng.usize(..5) == 0);
                    request.logprobs = request.echo.then_some(1);
                    (request.sampling.temperature, request.sampling.seed) = (f32::from(rng.u8(..2)), Some(rng.u64(..)));
                }));
            }
            world.step();
            clients.retain_mut(|client| !client.read() && rng.usize(..1000) > 0);
            if clients.is_empty() && unsent == 0 {
                break;
            }
        }
        world.assert_empty();
    }
}

#[test]
fn a_repeated_prompt_is_cached_up_to_its_last_token() {
    for (len, cached) in [(31, 16), (32, 16), (33, 32)] {
        let mut world = World::new(capacity(20, 4), &Options::default());
        let counts = [1, 1, 2, 1].map(|token| {
            let mut client = world.send(vec![token; len], len + 5, |_| ());
            world.finish(&mut client);
            client.cached_tokens
        });
        assert_eq!(counts, [0, cached, 0, cached]);
    }
}

#[test]
fn a_long_prompt_does_not_hold_up_a_running_answer() {
    let mut world = World::new(capacity(100, 4), &Options::default());
    let mut short = world.send(vec![1], 21, |_| ());
    let mut long = world.send(vec![2; 1000], 1001, |_| ());
    assert_eq!(world.finish(&mut short), 20);
    world.finish(&mut long);
}

#[test]
fn a_client_that_leaves_frees_everything_at_the_next_step() {
    let mut world = World::new(capacity(100, 1), &Options::default());
    for (prompt_len, steps) in [(500, 0), (500, 3), (5, 10)] {
        let clients = [1, 2].map(|token| world.send(vec![token; prompt_len], 1500, |_| ()));
        (0..steps).for_each(|_| world.step());
        drop(clients);
        world.assert_empty();
    }
}

#[test]
fn a_client_that_stops_reading_is_paused_then_dropped() {
    let mut world = World::new(capacity(200, 4), &Options::default());
    let [mut deaf, mut slow, mut other] = [1500, 600, 301].map(|max_len| world.send(vec![1], max_len, |_| ()));
    assert_eq!(world.finish(&mut other), 300);
    assert!(deaf.updates.len() <= 256);
    world.finish(&mut slow);
    world.assert_empty();
    let last = std::iter::from_fn(|| deaf.updates.try_recv().ok()).last();
    assert!(matches!(last, Some(Update::Failed(error)) if error.message().contains("not read for 30s")));
}

#[test]
fn a_long_prompt_does_not_hold_up_a_short_one_behind_it() {
    let mut world = World::new(capacity(100, 4), &Options::default());
    let mut long = world.send(vec![2; 1000], 1001, |_| ());
    world.step();
    let mut short = world.send(vec![1; 14], 15, |_| ());
    assert_eq!(world.finish(&mut short), 2);
    world.finish(&mut long);
}

#[test]
fn a_client_that_stops_reading_gives_up_its_place_and_loses_nothing() {
    let mut world = World::new(capacity(200, 1), &Options::default());
    let [mut slow, mut other] = [600, 11].map(|max_len| world.send(vec![1], max_len, |_| ()));
    assert!(world.finish(&mut other) < 256);
    world.finish(&mut slow);
    world.assert_empty();
}
