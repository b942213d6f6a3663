//! What the prefix cache supplies, in each kind of cache group.

use super::*;

fn hybrid_world() -> World {
    World::new(with_group(capacity(200, 4), CacheCapacity::Recurrent { slots: 20 }), &Options::default())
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
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    // Each prompt has two whole blocks, and a third while it runs.
    let mut world = World::new(capacity(6, 1), &Options::default());
    assert_eq!([1, 2, 1, 3, 1, 2].map(|token| world.cached_tokens(&[token; 33], 1)), [0, 0, 32, 0, 32, 16]);
}

#[test]
fn a_prefix_is_shared_only_under_the_same_salt() {
    let mut world = hybrid_world();
    let cached = [Some("a"), None, Some(""), Some("a"), None, Some("")].map(|salt| {
        let mut client = world.send(vec![1; 33], 34, |request| request.cache_salt = salt.map(str::to_owned));
        world.finish(&mut client);
        client.cached_tokens
    });
    assert_eq!(cached, [0, 0, 0, 32, 32, 32]);
}

#[test]
fn a_window_frees_the_blocks_behind_it_and_keeps_the_prefix_cache() {
    // 20 tokens of window and 15 of a step touch four blocks at most.
    let window = CacheCapacity::Paged { blocks: 4, window: Some(20) };
    let mut world = World::new(with_group(capacity(40, 4), window), &Options::default());
    let cached = [20, 1, 1].map(|new_tokens| world.cached_tokens(&[1; 500], new_tokens));
    assert_eq!((cached[0], cached[2]), (0, 496));
    world.assert_empty();
}

#[test]
fn recurrent_state_resumes_at_the_end_of_a_prompt_and_of_its_answer() {
    let mut world = hybrid_world();
    let mut first = world.send(vec![1; 100], 400, |_| ());
    world.finish(&mut first);
    assert_eq!(world.cached_tokens(&[first.prompt, first.answer, vec![2; 5]].concat(), 1), 384);
    // The answer's 18 snapshots have replaced each other, and not the prompt's.
    assert_eq!(world.cached_tokens(&[1; 100], 1), 96);
}

#[test]
fn recurrent_state_resumes_where_earlier_prompts_diverged() {
    let mut world = hybrid_world();
    let cached = [2, 3, 4, 5].map(|token| world.cached_tokens(&[[1; 70], [token; 70]].concat(), 1));
    assert_eq!(cached, [0, 0, 64, 64]);
}

#[test]
fn recurrent_state_resumes_before_the_last_message() {
    let mut world = hybrid_world();
    let request = Request::new(Prompt::Tokens(Vec::new()));
    let mut prefixes = PrefixChain::new(Some(PrefixExtras::default()), &[1; 100]);
    prefixes.last_message = 70;
    let goal = Goal::Generate { sampler: Box::new(Sampler::new(&request, 100, &[END], None)), max_len: 101 };
    let (sequence, _updates) = Sequence::new(&[1; 100], prefixes, goal, &request, Admission::new(1).permit().unwrap());
    world.stepper.scheduler.add(sequence, Ticket { request: 0, priority: 0 });
    (0..10).for_each(|_| world.step());
    assert_eq!(world.cached_tokens(&[[1; 70], [2; 70]].concat(), 1), 64);
}

#[test]
fn a_prompt_is_read_once_for_all_its_answers() {
    for prefix_cache in [true, false] {
        let capacity = with_group(capacity(200, 8), CacheCapacity::Recurrent { slots: 20 });
        let mut world = World::new(capacity, &Options { prefix_cache, ..Options::default() });
        let mut clients = world.send_many(12, vec![1; 100], 110, |_| ());
        clients.iter_mut().for_each(|client| _ = world.finish(client));
        assert_eq!(Vec::from_iter(clients.iter().map(|client| client.cached_tokens)), [&[0][..], &[96; 11]].concat());
        assert_eq!(world.cached_tokens(&[1; 100], 1), if prefix_cache { 96 } else { 0 });
    }
}
