//! Draws on a GPU, against a plain sort in f64 of the very logits that it has.

use serde_json::json;
use tailrace_backend::{Adjustment, Backend, Batch, Draw, Filters, LogitEdits, Output, Want};

use crate::machine::{AMPLE_MIB, Machine, exact};
use crate::support::random_llama;

/// Runs one token for each draw, and hands on each row's output.
fn step(backend: &mut dyn Backend, want: Want, draws: &[Draw], mut take: impl FnMut(usize, Output<'_>) + Send) {
    let mut batch = Batch::new(backend.capacity());
    for (index, draw) in (0..).zip(draws) {
        batch.push_with_blocks(0, &[index], [(index, want)]);
        if want == Want::Draw {
            batch.push_draw().clone_from(draw);
        }
    }
    backend.step_serially(&batch, &mut take).unwrap();
}

/// The weight that each token is left with. Each filter keeps the tokens that tie with its last.
fn weights(logits: &[f32], Draw { edits, filters, .. }: &Draw) -> Vec<f64> {
    let mut logits = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit)));
    for &Adjustment { token, bias, repetition, penalty } in &edits.adjustments {
        let (biased, repetition) = (logits[token as usize] + f64::from(bias), f64::from(repetition));
        logits[token as usize] =
            if biased < 0.0 { biased * repetition } else { biased / repetition } - f64::from(penalty);
    }
    for (id, logit) in logits.iter_mut().enumerate() {
        let is_allowed = edits.allowed.get(id / 32).is_none_or(|word| word >> (id % 32) & 1 == 1);
        *logit = if !is_allowed {
            f64::NEG_INFINITY
        } else if edits.is_flat {
            0.0
        } else {
            *logit
        };
    }
    let peak = logits.iter().copied().fold(f64::MIN, f64::max);
    let mut weights =
        Vec::from_iter(logits.iter().map(|logit| (f64::from(filters.scale.unwrap()) * (logit - peak)).exp2()));

    // Keeps the tokens of lowest rank, until their sizes come to what is needed.
    let keep = |weights: &mut Vec<f64>, rank: &dyn Fn(f64) -> f64, size: &dyn Fn(f64) -> f64, mut needed: f64| {
        let mut order = Vec::from_iter(weights.iter().copied().filter(|&weight| weight > 0.0));
        order.sort_by(|a, b| rank(*a).total_cmp(&rank(*b)));
        let last = order.iter().find(|&&weight| {
            needed -= size(weight);
            needed <= 0.0
        });
        let most = last.map_or(f64::MAX, |&weight| rank(weight));
        weights.iter_mut().filter(|weight| rank(**weight) > most).for_each(|weight| *weight = 0.0);
    };
    let total = |weights: &[f64]| weights.iter().sum::<f64>();
    if let Some(k) = filters.top_k {
        keep(&mut weights, &|weight| -weight, &|_| 1.0, k as f64);
    }
    if let Some(share) = filters.top_p {
        let needed = f64::from(share) * total(&weights);
        keep(&mut weights, &|weight| -weight, &|weight| weight, needed);
    }
    let least = filters.min_p.map_or(0.0, f64::from);
    weights.iter_mut().filter(|weight| **weight < least).for_each(|weight| *weight = 0.0);
    if let Some(share) = filters.typical_p {
        let whole = total(&weights);
        let entropy: f64 =
            weights.iter().filter(|&&weight| weight > 0.0).map(|it| -it / whole * (it / whole).ln()).sum();
        keep(
            &mut weights,
            &|weight| (-(weight / whole).ln() - entropy).abs(),
            &|weight| weight,
            f64::from(share) * whole,
        );
    }
    weights
}

fn random_draw(random: &mut fastrand::Rng, vocab_size: usize) -> Draw {
    let mut maybe = |choices: &[f32]| random.bool().then(|| choices[random.usize(..choices.len())]);
    let filters = Filters {
        scale: maybe(&[0.3, 4.0, 30.0, 1e30]).or(Some(1.44)),
        top_k: maybe(&[1.0, 7.0, 50.0, 3000.0]).map(|k| k as usize),
        top_p: maybe(&[1e-9, 0.3, 0.9, 0.999]),
        min_p: maybe(&[0.01, 0.4, 1.0]),
        typical_p: maybe(&[0.2, 0.9]),
        uniform: [0.0, 1.0 - f64::EPSILON, random.f64(), random.f64(), random.f64()][random.usize(..5)],
    };
    let mut edits = LogitEdits::default();
    if random.bool() {
        let adjust = |token| Adjustment { token, bias: 4.0 * random.f32(), repetition: 1.3, penalty: random.f32() };
        edits.adjustments = (0..vocab_size as u32).step_by(7).map(adjust).collect();
    }
    if random.bool() {
        edits.allowed = (0..vocab_size.div_ceil(32)).map(|_| random.u32(..) & random.u32(..)).collect();
        edits.is_flat = random.u8(..4) == 0;
    }
    Draw { edits, filters, given: None, num_top: random.usize(..3) * 10 }
}

#[test]
fn draws_are_those_of_a_sort_at_any_vocabulary() {
    let machine = Machine::new(&[AMPLE_MIB * 2]);
    let mut random = fastrand::Rng::with_seed(5);
    for (vocab_size, count) in [(70, 64), (5003, 64), (128_000, 12)] {
        let model = random_llama(json!({"vocab_size": vocab_size, "num_hidden_layers": 1}));
        let mut backend = machine.load(model.path(), exact()).unwrap();
        let draws = Vec::from_iter((0..count).map(|_| random_draw(&mut random, vocab_size)));
        let mut logits = vec![Vec::new(); count];
        step(&mut *backend, Want::Logits, &draws, |row, output| {
            let Output::Logits(output) = output else { panic!("{output:?}") };
            logits[row] = output.values.to_vec();
        });

        let mut num_exact = 0;
        step(&mut *backend, Want::Draw, &draws, |row, output| {
            let (Output::Drawn(drawn), logits, draw) = (output, &logits[row], &draws[row]) else {
                panic!("{output:?}")
            };
            let (weights, token) = (weights(logits, draw), drawn.token as usize);
            let [before, total] = [token, vocab_size].map(|end| weights[..end].iter().sum::<f64>());
            let target = draw.filters.uniform * total;
            // In f32, the edge of a filter may fall one very light token away.
            let miss = (before - target).max(target - before - weights[token]) / total;
            assert!(weights[token] > 0.0 && miss < 2e-5, "{vocab_size}: {:?} missed by {miss}", draw.filters);
            num_exact += usize::from(miss <= 1e-9);

            let log_sum_exp = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
            let mut likeliest = Vec::from_iter(0..vocab_size as u32);
            likeliest.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            assert!(drawn.top.iter().map(|&(id, _)| id).eq(likeliest[..draw.num_top].iter().copied()));
            for &(id, logprob) in drawn.top.iter().chain([&(drawn.token, drawn.logprob)]) {
                assert!((logits[id as usize] - log_sum_exp - logprob).abs() < 1e-4);
            }
        });
        assert!(num_exact + 1 >= count, "{num_exact} of {count}");
    }
}
