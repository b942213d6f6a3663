use serde_json::Value;
use tailrace_core::Prompt;

use super::*;

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.35, 0.1];

fn logits(values: &[f32]) -> Logits<'_> {
    Logits { values, arg_max: likeliest(values, 1)[0], log_sum_exp: 0.0 }
}

fn sampler(prompt_len: usize, adjust: impl FnOnce(&mut Request)) -> Sampler {
    let mut request = Request::new(Prompt::Tokens(Vec::new()));
    adjust(&mut request);
    Sampler::new(&request, prompt_len, &[1], None)
}

#[track_caller]
fn check(temperature: f32, top_k: usize, top_p: f32, weights: [f32; 5]) {
    const DRAWS: usize = 8_000;
    let (values, mut scratch, mut counts) = (PROBABILITIES.map(f32::ln), SamplerScratch::new(5), [0; 5]);
    for draw in 0..DRAWS {
        let sampler = sampler(0, |Request { sampling, .. }| {
            (sampling.temperature, sampling.top_k, sampling.top_p) = (Some(temperature), Some(top_k), Some(top_p));
            sampling.seed = Some(draw as u64 / 20);
        });
        counts[sampler.draw(&mut scratch, logits(&values), draw % 20) as usize] += 1;
    }
    for (count, weight) in counts.into_iter().zip(weights) {
        let share = weight / weights.iter().sum::<f32>();
        let four_sigma = 4.0 * (share * (1.0 - share) / DRAWS as f32).sqrt();
        assert!((count as f32 / DRAWS as f32 - share).abs() <= four_sigma, "{counts:?} for {weights:?}");
    }
}

#[test]
fn draws_follow_the_filtered_distribution() {
    check(1.0, 0, 1.0, PROBABILITIES);
    check(0.5, 0, 1.0, PROBABILITIES.map(|p| p * p));
    check(0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
    check(1e-42, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
    check(1.0, 2, 1.0, [0.0, 0.4, 0.0, 0.35, 0.0]);
    check(1.0, 9, 1.0, PROBABILITIES);
    // A tie with the k-th stays, and so does the token that crosses top-p.
    check(1.0, 3, 1.0, [0.1, 0.4, 0.0, 0.35, 0.1]);
    check(1.0, 0, 0.5, [0.0, 0.4, 0.0, 0.35, 0.0]);
    check(1.0, 0, 1e-9, [0.0, 1.0, 0.0, 0.0, 0.0]);
    // Top-p sees what top-k left: 0.4 is over half of 0.75.
    check(1.0, 2, 0.5, [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn lists_the_likeliest_in_order() {
    assert_eq!(likeliest(&PROBABILITIES, 3), [1, 3, 0]);
    assert_eq!(likeliest(&PROBABILITIES, 9), [1, 3, 0, 4, 2]);
    assert!(likeliest(&PROBABILITIES, 0).is_empty());
}

/// `tests/reference/sampling.py` ran these cases through transformers' own processors.
#[test]
fn the_controls_leave_the_distribution_that_transformers_does() {
    let file: Value = serde_json::from_str(include_str!("../../tests/sampling.json")).unwrap();
    let values: Vec<f32> = serde_json::from_value(file["logits"].clone()).unwrap();
    let tokens: Vec<u32> = serde_json::from_value(file["tokens"].clone()).unwrap();
    for case in file["cases"].as_array().unwrap() {
        let number = |key: &str| case[key].as_f64().map(|value| value as f32);
        let mut sampler = sampler(tokens.len(), |Request { sampling, min_tokens, .. }| {
            (sampling.temperature, sampling.repetition_penalty) = (number("temperature"), number("repetition_penalty"));
            (sampling.top_p, sampling.min_p, sampling.typical_p) =
                (number("top_p"), number("min_p"), number("typical_p"));
            (sampling.top_k, *min_tokens) =
                (number("top_k").map(|k| k as usize), number("min_tokens").unwrap_or(0.0) as usize);
            sampling.logit_bias = serde_json::from_value(case["logit_bias"].clone()).unwrap_or_default();
        });
        let mut scratch = SamplerScratch::new(values.len());
        sampler.sample(&mut scratch, logits(&values), &tokens).unwrap();
        let (expected, kept) = (case["probabilities"].as_object().unwrap(), Vec::from_iter(scratch.multinomial.kept()));
        let agrees = |(id, share): &(u32, f64)| {
            expected.get(&id.to_string()).is_some_and(|it| (it.as_f64().unwrap() / share - 1.0).abs() < 1e-4)
        };
        assert!(kept.len() == expected.len() && kept.iter().all(agrees), "{case}: {kept:?}");
    }
}

#[test]
fn penalties_count_the_tokens_that_they_should() {
    let adjusted = |adjust: fn(&mut Sampling)| {
        let (mut scratch, mut sampler) = (SamplerScratch::new(4), sampler(2, |request| adjust(&mut request.sampling)));
        for len in [2, 3, 3, 7, 8] {
            sampler.sample(&mut scratch, logits(&[4.0, -4.0, 4.0, 4.0]), &[0, 1, 1, 2, 2, 2, 2, 0][..len]).unwrap();
        }
        scratch.edited
    };
    assert_eq!(adjusted(|it| it.presence_penalty = 0.5), [3.5, -4.5, 3.5, 4.0]);
    assert_eq!(adjusted(|it| it.frequency_penalty = 0.5), [3.5, -4.5, 2.0, 4.0]);
    assert_eq!(adjusted(|it| it.share_penalty = 2.0), [3.5, -4.5, 3.0, 4.0]);
    assert_eq!(adjusted(|it| it.repetition_penalty = Some(2.0)), [2.0, -8.0, 2.0, 4.0]);
    assert!(adjusted(|it| it.repetition_penalty = Some(f32::MIN_POSITIVE)).iter().all(|logit| logit.is_finite()));
}

#[test]
fn shortcuts_keep_what_a_full_sort_of_a_large_vocabulary_keeps() {
    let mut rng = fastrand::Rng::with_seed(3);
    let values = Vec::from_iter((0..60_000).map(|_| 3.0 * ((0..12).map(|_| rng.f32()).sum::<f32>() - 6.0)));
    let total: f64 = values.iter().map(|&logit| f64::from(logit).exp()).sum();
    let shares = Vec::from_iter(values.iter().map(|&logit| f64::from(logit).exp() / total));
    let entropy: f64 = shares.iter().map(|share| -share * share.ln()).sum();
    for (is_typical, wanted) in [(false, 0.5), (false, 0.9), (true, 0.5), (true, 0.9), (true, 0.99)] {
        let (mut scratch, mut order) = (SamplerScratch::new(values.len()), Vec::from_iter(0..values.len() as u32));
        let rank = |id: &u32| (-shares[*id as usize].ln() - if is_typical { entropy } else { 0.0 }).abs();
        order.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        let mut sum = 0.0;
        order.retain(|&id| {
            sum += shares[id as usize];
            sum - shares[id as usize] < f64::from(wanted)
        });
        order.sort_unstable();
        let sampler = sampler(0, |Request { sampling, .. }| {
            sampling.temperature = Some(1.0);
            *(if is_typical { &mut sampling.typical_p } else { &mut sampling.top_p }) = Some(wanted);
        });
        sampler.draw(&mut scratch, logits(&values), 0);
        let kept = Vec::from_iter(scratch.multinomial.kept().map(|(id, _)| id));
        // In f32, the edge may fall one very light token away.
        let is_odd = |id: &u32| kept.binary_search(id).is_ok() != order.binary_search(id).is_ok();
        let odd = Vec::from_iter((0..values.len() as u32).filter(is_odd).map(|id| shares[id as usize]));
        assert!(odd.len() <= 1 && odd.iter().all(|&share| share < 1e-5), "{is_typical} {wanted}: {odd:?}");
    }
}

#[test]
fn a_draw_is_described_as_if_rejected_draft_tokens_had_never_been() {
    let mut sampler = sampler(2, |Request { sampling, min_tokens, .. }| {
        (sampling.frequency_penalty, sampling.repetition_penalty, *min_tokens) = (0.5, Some(2.0), 2);
        sampling.logit_bias = [(2, 1.0)].into();
    });
    let edited = |sampler: &mut Sampler, tokens: &[u32]| {
        let (mut draw, mut values) = (Draw::default(), [0.0; 5]);
        sampler.describe(&mut draw, values.len(), tokens).unwrap();
        logits_processor::apply(&draw.edits, &[4.0; 5], &mut values);
        values
    };
    // The end token, 1, is ruled out until the answer has two tokens.
    assert_eq!(edited(&mut sampler, &[0, 0, 2]), [2.0, f32::NEG_INFINITY, 2.0, 4.0, 4.0]);
    assert_eq!(edited(&mut sampler, &[0, 0, 2, 2, 3, 0]), [1.5, 4.0, 1.5, 1.5, 4.0]);
    sampler.rewind(&[0, 0, 2, 2, 3, 0], 3);
    assert_eq!(edited(&mut sampler, &[0, 0, 2, 4]), [2.0, 4.0, 2.0, 4.0, 1.5]);
}
