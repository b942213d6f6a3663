//! Background work takes the time that live requests leave, and little more.

use super::*;

/// More requests than the batch holds, each with a prompt of its own.
fn send_batch(world: &mut World, count: u32, max_len: usize) -> Vec<Client> {
    let prompt = |index: u32| (0..20).map(|at| (index >> (at % 3 * 4)) % 16).collect();
    (0..count).map(|index| world.send(prompt(index), max_len, |request| request.is_background = true)).collect()
}

fn seconds_of_a_stream(world: &mut World, batch: &mut Vec<Client>) -> f32 {
    let (began, mut stream) = (world.now(), world.send(vec![7; 30], 230, |_| ()));
    while !stream.read() {
        world.step();
        batch.retain_mut(|client| !client.read());
    }
    (world.now() - began).as_secs_f32()
}

#[test]
fn a_batch_slows_a_stream_by_under_a_tenth_and_still_advances() {
    for drafter in [Drafter::Off, Drafter::Lookup, Drafter::Builtin(near_miss, 0.01)] {
        let world = || World::with(capacity(200, 4), &Options::default(), next_token, drafter);
        let alone = seconds_of_a_stream(&mut world(), &mut Vec::new());

        let mut world = world();
        let mut batch = send_batch(&mut world, 30, 30);
        (0..8).for_each(|_| world.step());
        batch.retain_mut(|client| !client.read());
        let written = |batch: &[Client]| batch.iter().map(|client| client.answer.len()).sum::<usize>();
        let before = (batch.len(), written(&batch));
        let beside = seconds_of_a_stream(&mut world, &mut batch);
        assert!(beside < 1.1 * alone, "{beside} s beside the batch, and {alone} s alone");
        assert!(!matches!(drafter, Drafter::Off) || (batch.len(), written(&batch)) != before);

        batch.iter_mut().for_each(|client| _ = world.finish(client));
        world.assert_empty();
    }
}

#[test]
fn a_live_request_takes_the_room_of_a_batch_at_once() {
    // The first batch fills the KV cache, and the second every place.
    for kv_blocks in [8, 200] {
        let mut world = World::new(capacity(kv_blocks, 4), &Options::default());
        let _batch = send_batch(&mut world, 30, 100);
        (0..20).for_each(|_| world.step());
        let mut live = world.send(vec![1; 5], 6, |request| request.priority = i64::MAX);
        assert_eq!(world.finish(&mut live), 1);
        let stats = world.stepper.scheduler.stats();
        assert!(stats.preemptions > 0 && (stats.background, stats.waiting) == (30, 0));
    }
}

#[test]
fn a_batch_waits_while_another_model_is_live() {
    let mut world = World::new(capacity(20, 4), &Options::default());
    let mut line = send_batch(&mut world, 1, 21).remove(0);
    world.stepper.scheduler.is_live_elsewhere = true;
    (0..20).for_each(|_| world.step());
    assert!(!line.read());
    world.stepper.scheduler.is_live_elsewhere = false;
    world.finish(&mut line);
}

#[test]
fn a_batch_leaves_the_prefix_of_a_live_chat_in_the_cache() {
    let (mut world, chat) = (World::new(capacity(20, 2), &Options::default()), [3; 65]);
    assert_eq!(world.cached_tokens(&chat, 1), 0);
    send_batch(&mut world, 40, 40).iter_mut().for_each(|client| _ = world.finish(client));
    assert_eq!(world.cached_tokens(&chat, 1), 64);
}
