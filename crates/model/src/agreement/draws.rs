//! The end of a step: the arg-max, the logits themselves, and draws.
//!
//! The engine draws for a CPU, so what a GPU draws is compared with a plain sort.

use std::slice;
use std::sync::{Mutex, PoisonError};

use tailrace_backend::{Adjustment, Draw, Filters, LogitEdits, Logits, Output, Want};

use super::probe::{Finding, Probe};
use crate::Error;
use crate::hardware::Load;

/// Each of a block's threads has several octets of so many.
const VOCAB_SIZE: usize = 2100;
/// Token ids are among the values, and so none may be off by one.
const TOLERANCE: f32 = 0.01 / VOCAB_SIZE as f32;

pub(super) fn check<D: Load>(probe: &mut Probe<'_, D>) -> Result<(), Error> {
    let random = |uniform| Filters { scale: Some(1.2), uniform, ..Filters::default() };
    let penalty = |token| Adjustment { token, bias: 3.0, repetition: 1.2, penalty: 0.5 };
    let edits = LogitEdits {
        adjustments: (0..VOCAB_SIZE as u32).step_by(3).map(penalty).collect(),
        allowed: (0..VOCAB_SIZE.div_ceil(32)).map(|_| probe.random.u32(..)).collect(),
        is_flat: false,
    };
    let draws = [
        Draw { filters: random(0.37), num_top: 3, ..Draw::default() },
        Draw { filters: Filters { top_k: Some(9), ..random(0.61) }, ..Draw::default() },
        Draw { filters: Filters { top_p: Some(0.3), ..random(0.83) }, ..Draw::default() },
        Draw { filters: Filters { min_p: Some(0.8), ..random(0.29) }, ..Draw::default() },
        Draw { filters: Filters { typical_p: Some(0.1), ..random(0.55) }, ..Draw::default() },
        Draw {
            filters: Filters { top_k: Some(99), top_p: Some(0.5), ..random(0.71) },
            edits: edits.clone(),
            ..Draw::default()
        },
        Draw { edits, ..Draw::default() },
        Draw { given: Some(77), ..Draw::default() },
    ];
    let on_device = if D::IS_GPU { Want::Draw } else { Want::Logits };
    let wants = [&vec![on_device; draws.len()][..], &[Want::ArgMax, Want::Logits]].concat();
    let values = Vec::from_iter(probe.values(wants.len() * VOCAB_SIZE).iter().map(|value| 4.0 * value));
    let mut logits = probe.device.new_rows(wants.len(), VOCAB_SIZE, false)?;
    probe.fill(&mut logits, &values, VOCAB_SIZE);

    let found = Mutex::new(Vec::new());
    // As one sequence, the rows come in order.
    probe.device.outputs(&logits, &wants, &draws, slice::from_ref(&(0..wants.len())), &|_, row, output| {
        let values = match (output, draws.get(row)) {
            (Output::Drawn(it), _) => summary(it.token, it.logprob, it.num_likelier, it.top.iter().copied()),
            (Output::Logits(logits), Some(draw)) => draw_by_sorting(logits, draw),
            (Output::Logits(it), None) => [it.values, &[it.arg_max as f32, it.log_sum_exp]].concat(),
            (Output::ArgMax(token), _) => vec![token as f32],
            (Output::NotFinite, _) => Vec::new(),
        };
        let operation = if row < draws.len() { format!("draw {row}") } else { format!("{:?}", wants[row]) };
        // The tolerance is a share of the largest value.
        let values = [values, vec![VOCAB_SIZE as f32]].concat();
        found.lock().unwrap_or_else(PoisonError::into_inner).push(Finding { operation, tolerance: TOLERANCE, values });
    })?;
    probe.findings.extend(found.into_inner().unwrap_or_else(PoisonError::into_inner));
    Ok(())
}

fn summary(token: u32, logprob: f32, num_likelier: usize, top: impl Iterator<Item = (u32, f32)>) -> Vec<f32> {
    [token as f32, logprob, num_likelier as f32]
        .into_iter()
        .chain(top.flat_map(|(id, logprob)| [id as f32, logprob]))
        .collect()
}

/// It takes no care of ties, which made-up logits do not have.
fn draw_by_sorting(logits: Logits<'_>, Draw { edits, filters, given, num_top }: &Draw) -> Vec<f32> {
    let likeliest_first = |values: &[f32]| {
        let mut tokens = Vec::from_iter((0..).zip(values.iter().map(|&logit| f64::from(logit))));
        tokens.sort_by(|a: &(u32, f64), b| b.1.total_cmp(&a.1));
        tokens
    };
    let mut edited = logits.values.to_vec();
    edits.adjustments.iter().for_each(|it| edited[it.token as usize] = it.apply(edited[it.token as usize]));
    let mut left = likeliest_first(&edited);
    left.retain(|(id, _)| edits.allowed.get(*id as usize / 32).is_none_or(|word| word >> (id % 32) & 1 == 1));
    let token =
        given.unwrap_or_else(|| filters.scale.map_or(left[0].0, |scale| draw_among(left, scale.into(), filters)));

    let logprob = |id: u32| logits.values[id as usize] - logits.log_sum_exp;
    let ranked = likeliest_first(logits.values);
    let num_likelier = given.and_then(|_| ranked.iter().position(|&(id, _)| id == token)).unwrap_or(0);
    summary(token, logprob(token), num_likelier, ranked[..*num_top].iter().map(|&(id, _)| (id, logprob(id))))
}

/// `left` has the tokens and their logits, likeliest first.
fn draw_among(mut left: Vec<(u32, f64)>, scale: f64, filters: &Filters) -> u32 {
    let peak = left[0].1;
    let weight = |&(_, logit): &(u32, f64)| libm::exp2(scale * (logit - peak));
    let total = |tokens: &[(u32, f64)]| tokens.iter().map(weight).sum::<f64>();
    // Keeps the first tokens, up to the one that brings their weight past a share of the whole.
    let keep_share = |tokens: &mut Vec<(u32, f64)>, share: f64| {
        let mut missing = share * total(tokens);
        tokens.retain(|token| {
            let is_kept = missing >= 0.0;
            missing -= weight(token);
            is_kept
        });
    };
    left.truncate(filters.top_k.unwrap_or(usize::MAX));
    keep_share(&mut left, filters.top_p.map_or(2.0, f64::from));
    left.retain(|token| weight(token) >= filters.min_p.map_or(0.0, f64::from));
    let mean = left.iter().map(|token| weight(token) * token.1).sum::<f64>() / total(&left);
    left.sort_by(|a, b| (a.1 - mean).abs().total_cmp(&(b.1 - mean).abs()));
    keep_share(&mut left, filters.typical_p.map_or(2.0, f64::from));
    left.sort_by_key(|&(id, _)| id);
    keep_share(&mut left, filters.uniform);
    left.last().map_or(0, |&(id, _)| id)
}
