//! Whatever makes a run's figures mean less than they seem to.

use super::ratio;
use crate::Load;
use crate::distribution::Distribution;
use crate::folder::Run;
use crate::report::numbers::{percent, short, time};
use crate::tally::Tally;

/// Of a run's time, or of its mean latency, what the load generator may take before it is blamed.
const GENERATOR_SHARE: f64 = 0.1;

pub(super) fn warnings(run: &Run, tally: &Tally) -> Vec<String> {
    let lag =
        tally.lag.mean().filter(|&lag| tally.latency.mean().is_some_and(|latency| lag > GENERATOR_SHARE * latency));
    let differs = |asked: Option<usize>, got: &Distribution, what: &str, why: &str| {
        let (asked, mean) = asked.zip(got.mean()).filter(|&(asked, mean)| (mean / asked as f64 - 1.0).abs() > 0.05)?;
        Some(format!("{what} had {} tokens on average, not {asked}: {why}", short(mean)))
    };
    let cached =
        ratio(tally.cached_tokens, tally.prompt_tokens.sum).filter(|&share| share > 0.5 && !run.shares_a_prefix);
    let guessed = ratio(tally.guessed_tokens, tally.output_tokens.sum)
        .filter(|&share| share > 0.2 && run.prompt_tokens.is_some());
    let is_short = matches!(run.load, Load::Concurrency(clients) if tally.requests < clients.into() && run.is_finished);
    let found = [
        (!run.is_finished).then(|| "it was stopped before its end; --resume goes on".to_owned()),
        (run.subject.is_stand_in == Some(true))
            .then(|| "these are the timings of a stand-in for SageMaker, and say nothing of any instance".to_owned()),
        tally.repeats.filter(|&repeats| repeats > 0).map(|repeats| {
            format!("{repeats} of {} prompts had been sent before, which a prefix cache profits from", tally.requests)
        }),
        lag.map(|lag| format!("the load generator was the limit: it sent requests {} late on average", time(lag))),
        (run.busy_share > 2.0 * GENERATOR_SHARE).then(|| {
            format!(
                "the load generator was the limit: it was too busy to read replies {} of the time",
                percent(run.busy_share)
            )
        }),
        guessed.map(|_| {
            "speculation guessed many tokens, as it does in answers to made prompts; use a --dataset".to_owned()
        }),
        is_short.then(|| "there were fewer requests than clients".to_owned()),
        (tally.output_tokens.count < tally.successes())
            .then(|| "the endpoint does not count its tokens; give --tokenizer".to_owned()),
        differs(run.prompt_tokens, &tally.prompt_tokens, "prompts", "give the endpoint's own --tokenizer"),
        differs(
            run.output_tokens,
            &tally.output_tokens,
            "answers",
            "the endpoint does not keep to a length that it is given",
        ),
        cached.map(|share| {
            let fix = if run.prompt_tokens.is_some() { "leave out --seed" } else { "use rows that it has not seen" };
            format!("{} of the prompts' tokens came from a prefix cache; {fix}", percent(share))
        }),
    ];
    found.into_iter().flatten().chain(run.notes.clone()).collect()
}
