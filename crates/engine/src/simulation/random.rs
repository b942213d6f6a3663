//! Random worlds: tiny pools of every kind of cache, speculation, greedy callers, and clients that leave.

use fastrand::Rng;

use super::*;

const REQUESTS_PER_WORLD: u64 = 40;

fn random_capacity(rng: &mut Rng, kv_blocks: usize) -> Capacity {
    let mut capacity = capacity(kv_blocks, rng.usize(1..9));
    if rng.usize(..5) < 2 {
        let window = rng.usize(1..40);
        let blocks = window_span(window, capacity.step_tokens) + rng.usize(..2) * rng.usize(..10);
        capacity.caches.push(CacheCapacity::Paged { blocks, window: Some(window) });
    }
    if rng.usize(..4) > 0 {
        let spare_slots = [1, 3, 24][rng.usize(..3)];
        capacity.caches.push(CacheCapacity::Recurrent { slots: capacity.max_batch + spare_slots });
    }
    if rng.bool() {
        capacity.caches.push(CacheCapacity::DraftState { slots: capacity.max_batch + rng.usize(1..24) });
    }
    capacity
}

fn randomise(request: &mut Request, rng: &mut Rng) {
    request.ignore_eos = rng.bool();
    request.echo = rng.usize(..5) == 0;
    request.logprobs = request.echo.then_some(1);
    request.priority = [0, 0, 0, -1, 5][rng.usize(..5)];
    request.tenant = [None, None, Some("a"), Some("b")][rng.usize(..4)].map(str::to_owned);
    request.is_background = rng.usize(..5) == 0;
    request.sampling.temperature = Some(rng.u8(..2).into());
    request.sampling.seed = Some(rng.u64(..));
    match rng.usize(..3) {
        0 => request.sampling.frequency_penalty = 0.5,
        1 => request.min_tokens = 9,
        _ => {}
    }
}

/// For more than a few thousand requests, set `SIMULATED_REQUESTS`.
#[test]
fn every_answer_is_that_of_its_request_alone_and_nothing_leaks_or_starves() {
    let requests = std::env::var("SIMULATED_REQUESTS").map_or(3600, |count| count.parse().unwrap());
    for seed in 0..requests / REQUESTS_PER_WORLD {
        let mut rng = Rng::with_seed(seed);
        let kv_blocks = rng.usize(2..14);
        let limit = kv_blocks * BLOCK_TOKENS;
        let drafters =
            [Drafter::Off, Drafter::Lookup, Drafter::Model(near_miss, 0.01), Drafter::Builtin(near_miss, 0.01)];
        let drafter = drafters[seed as usize % drafters.len()];
        let options = Options { prefix_cache: seed % 5 != 0, ..Options::default() };
        let mut world = World::with(random_capacity(&mut rng, kv_blocks), &options, next_token, drafter);
        // In some worlds requests crowd in, and in others there is time to speculate.
        let pause = [4, 60][rng.usize(..2)];
        let stems: [Vec<u32>; 2] = [(); 2].map(|()| (0..limit).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect());
        let mut clients = Vec::new();
        let mut unsent = REQUESTS_PER_WORLD;
        for step in 0.. {
            assert!(step < 40_000, "a request starved with seed {seed}");
            while unsent > 0 && rng.usize(..pause) == 0 {
                unsent -= 1;
                let len = rng.usize(1..limit.min(100));
                let mut prompt = stems[rng.usize(..2)][..rng.usize(..=len)].to_vec();
                prompt.resize_with(len, || rng.u32(..VOCAB_SIZE as u32));
                let answers = if rng.usize(..20) == 0 { rng.u64(2..12) } else { 1 };
                let max_len = rng.usize(len + 1..=limit);
                clients.extend(world.send_many(answers, prompt, max_len, |request| randomise(request, &mut rng)));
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
