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
    assert_eq!(world.cached_tokens(&[first.prompt, first.answer, vec![2; 5]].concat(), 1), 96 + 4 * 64);
    // The answer's 4 snapshots have replaced each other, and not the prompt's.
    assert_eq!(world.cached_tokens(&[1; 100], 1), 96);
}

#[test]
fn recurrent_state_resumes_where_earlier_prompts_diverged() {
    let mut world = hybrid_world();
    let cached = [2, 3, 4, 5].map(|token| world.cached_tokens(&[[1; 70], [token; 70]].concat(), 1));
    assert_eq!(cached, [0, 0, 64, 64]);
}

/// Sends a prompt with these landmarks, for one new token.
fn send_chat(world: &mut World, prompt: Vec<u32>, landmarks: Landmarks) -> Client {
    world.landmarks = landmarks;
    let max_len = prompt.len() + 1;
    world.send(prompt, max_len, |_| ())
}

#[test]
fn recurrent_state_resumes_at_each_landmark() {
    let mut world = hybrid_world();
    let mut first = send_chat(&mut world, vec![1; 200], Landmarks { system_end: 40, next_turn: 70, answer_start: 150 });
    world.finish(&mut first);
    let cached = [40, 70, 150].map(|shared| world.cached_tokens(&[vec![1; shared], vec![2; 70]].concat(), 1));
    assert_eq!(cached, [32, 64, 144]);
}

#[test]
fn a_landmark_outlives_an_agents_loop_of_more_steps_than_there_are_slots() {
    let mut world = hybrid_world();
    for step in 0..40 {
        let mut client =
            send_chat(&mut world, vec![1; 100 + 20 * step], Landmarks { next_turn: 70, ..Landmarks::default() });
        world.finish(&mut client);
    }
    assert_eq!(world.cached_tokens(&[[1; 70], [2; 70]].concat(), 1), 64);
}

#[test]
fn chats_that_arrive_together_read_their_system_prompt_once() {
    for mut world in [hybrid_world(), World::new(capacity(200, 4), &Options::default())] {
        let landmarks = Landmarks { system_end: 100, ..Landmarks::default() };
        let chat = |token: u32| [vec![1; 100], vec![token; 60 - 5 * token as usize]].concat();
        let mut clients = Vec::from_iter((2..10).map(|token| send_chat(&mut world, chat(token), landmarks)));
        clients.iter_mut().for_each(|client| _ = world.finish(client));
        let mut cached = Vec::from_iter(clients.iter().map(|client| client.cached_tokens));
        cached.sort_unstable();
        assert_eq!(cached, [&[0][..], &[96; 7]].concat());
    }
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
