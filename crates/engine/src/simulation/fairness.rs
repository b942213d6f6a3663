//! No caller stalls another: not by its length, its number of answers, its priority, or by not reading.

use super::*;

#[test]
fn a_panic_in_one_request_fails_it_alone() {
    let mut world = World::new(capacity(20, 4), &Options::default());
    // Admission would have refused this id, which has no logit to penalise.
    let mut faulty = world.send(vec![1 << 20], 30, |request| request.sampling.repetition_penalty = Some(2.0));
    let mut other = world.send(vec![2], 30, |_| ());
    world.finish(&mut other);
    assert!(matches!(faulty.updates.try_recv(), Ok(Update::Failed(error)) if error.message().contains("met a bug")));
    world.assert_empty();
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

#[test]
fn a_short_request_starts_at_once_beside_many_answers_or_long_prompts() {
    // The first crowd fills the batch, the second the KV cache, and the third every step.
    for (kv_blocks, requests, answers, prompt_len) in [(900, 1, 128, 5), (9, 1, 128, 5), (900, 3, 1, 1500)] {
        let mut world = World::new(capacity(kv_blocks, 8), &Options::default());
        let send = |token| world.send_many(answers, vec![token; prompt_len], prompt_len + 100, |_| ());
        let mut crowd = Vec::from_iter((1..=requests).flat_map(send));
        for _ in 0..5 {
            (0..7).for_each(|_| world.step());
            let mut short = world.send(vec![9; 4], 5, |_| ());
            assert_eq!(world.finish(&mut short), 1, "beside {requests} requests for {answers} answers");
        }
        while !crowd.is_empty() {
            world.step();
            crowd.retain_mut(|client| !client.read());
        }
    }
}

#[test]
fn two_requests_for_many_answers_share_the_batch_evenly() {
    let mut world = World::new(capacity(900, 8), &Options::default());
    let first = world.send_many(20, vec![1], 200, |_| ());
    (0..5).for_each(|_| world.step());
    let second = world.send_many(20, vec![2], 200, |_| ());
    (0..20).for_each(|_| world.step());
    let num_running = |clients: &[Client]| clients.iter().filter(|client| client.updates.len() > 15).count();
    assert_eq!([num_running(&first), num_running(&second)], [4, 4]);
}

#[test]
fn a_lower_priority_value_goes_first() {
    let mut world = World::new(capacity(100, 1), &Options::default());
    let mut clients = [3, -2, 0].map(|priority| world.send(vec![1], 11, |request| request.priority = priority));
    for index in [1, 2, 0] {
        assert_eq!(world.finish(&mut clients[index]), 10);
    }
}

#[test]
fn the_highest_priority_value_is_preempted_first() {
    let mut world = World::new(capacity(6, 2), &Options::default());
    let _older = world.send(vec![1], 90, |request| request.priority = 1);
    world.step();
    let mut urgent = world.send(vec![2], 81, |_| ());
    assert_eq!(world.finish(&mut urgent), 80);
}

#[test]
fn the_lowest_priority_finishes_under_an_endless_flood_of_higher_ones() {
    let mut world = World::new(capacity(8, 4), &Options::default());
    let mut lowest = world.send(vec![1; 60], 120, |request| request.priority = i64::MAX);
    let mut flood = Vec::new();
    let is_done = (0..2000).any(|step| {
        flood.retain_mut(|client: &mut Client| !client.read());
        while flood.len() < 10 {
            flood.push(world.send(vec![step % 30 + 2; 10], 40, |_| ()));
        }
        world.step();
        lowest.read()
    });
    assert!(is_done);
}

#[test]
fn a_long_prompt_slows_a_stream_five_times_at_most_and_itself_takes_a_third_longer() {
    // A full chunk would take about 40 times as long as a decode step.
    let capacity = Capacity { step_tokens: 192, ..capacity(300, 4) };
    let run = |has_stream: bool| {
        let mut world = World::new(capacity.clone(), &Options::default());
        let mut stream = has_stream.then(|| world.send(vec![1; 20], 2000, |_| ()));
        (0..5).for_each(|_| world.step());
        let began = world.now();
        let mut long = world.send(vec![2; 500], 501, |_| ());
        let steps = (1..).find(|_| {
            world.step();
            stream.as_mut().map(Client::read);
            long.read()
        });
        (world.now() - began, steps.unwrap())
    };
    let (alone, _) = run(false);
    let (beside, steps) = run(true);
    assert!(beside / steps < 5 * STEP_TIME, "{:?}", beside / steps);
    assert!(beside < alone * 4 / 3, "{beside:?} against {alone:?}");
}

#[test]
fn short_answers_run_together_while_long_prompts_are_read() {
    let mut world = World::new(capacity(900, 12), &Options::default());
    let _long = [2, 3].map(|token| world.send(vec![token; 1900], 1901, |_| ()));
    world.step();
    let mut answers = world.send_many(8, vec![1; 2], 22, |_| ());
    let steps: usize = answers.iter_mut().map(|answer| world.finish(answer)).sum();
    // One after the other, they would take 160 steps.
    assert!(steps < 40, "{steps}");
}

#[test]
fn nobody_is_preempted_for_a_prompt_that_would_still_not_fit() {
    let mut world = World::new(capacity(40, 8), &Options::default());
    let _answers = world.send_many(6, vec![1; 321], 360, |_| ());
    (0..20).for_each(|_| world.step());
    let _large = world.send(vec![2; 330], 331, |_| ());
    (0..3).for_each(|_| world.step());
    assert_eq!(world.stepper.scheduler.stats().running, 6);
}

#[test]
fn requests_take_turns_even_at_one_place() {
    let mut world = World::new(capacity(100, 1), &Options::default());
    let _many = world.send_many(64, vec![1], 11, |_| ());
    world.step();
    let mut short = world.send(vec![2], 2, |_| ());
    // It waits for the answer that runs, and for at most one that was in the queue before it.
    assert!(world.finish(&mut short) <= 20);
}

#[test]
fn a_tenant_has_its_turn_whatever_another_has_queued() {
    let of = |name: &str, priority| {
        let tenant = Some(name.to_owned());
        move |request: &mut Request| (request.tenant, request.priority) = (tenant, priority)
    };
    // With one place the newcomer waits for one answer of 10 tokens, and with four it pre-empts one.
    for (max_batch, most_steps) in [(1, 10), (4, 1)] {
        let mut world = World::new(capacity(200, max_batch), &Options::default());
        let _crowd = Vec::from_iter((0..40).map(|_| world.send(vec![1], 11, of("crowd", -5))));
        world.step();
        let mut other = world.send(vec![2], 2, of("other", 0));
        assert_eq!(world.finish(&mut other), most_steps);
    }
}

#[test]
fn a_priority_does_not_put_a_long_prompt_before_another_tenants_short_one() {
    let mut world = World::new(capacity(200, 4), &Options::default());
    let _long = world.send(vec![1; 900], 901, |it| (it.tenant, it.priority) = (Some("long".to_owned()), -5));
    world.step();
    let mut short = world.send(vec![2], 2, |it| it.tenant = Some("short".to_owned()));
    assert_eq!(world.finish(&mut short), 1);
}

#[test]
fn a_tenant_gets_its_share_of_a_queue_that_another_has_filled() {
    let [crowd, other] = ["crowd", "other"].map(|name| {
        let mut request = Request::new(Prompt::Tokens(Vec::new()));
        request.tenant = Some(name.to_owned());
        Tenant::of(&request)
    });
    let admission = Admission::new(10);
    let fill = |tenant| Vec::from_iter(std::iter::from_fn(|| admission.permit(tenant).ok()));
    let permits = [fill(crowd), fill(other)];
    assert_eq!(permits.each_ref().map(Vec::len), [10, 5]);
    drop(permits);
    assert_eq!(fill(other).len(), 10);
}
