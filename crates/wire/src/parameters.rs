//! The `parameters` of TGI, LMI, JumpStart and hand-written handlers. Each takes the others' spellings too.

use tailrace_core::{Error, Prompt, Request};

use crate::constraint;
use crate::fields::{Fields, Neutral};

/// TGI checks only this much of `max_new_tokens` against the context, and its clients rely on that.
const CHECKED_NEW_TOKENS: usize = 1024;

const UNSUPPORTED: [(&str, Neutral); 7] = [
    ("watermark", Neutral::Empty),
    ("adapter_id", Neutral::Empty),
    ("num_beams", Neutral::Number(1.0)),
    ("no_repeat_ngram_size", Neutral::Number(0.0)),
    ("use_beam_search", Neutral::Empty),
    ("bad_words", Neutral::Empty),
    ("n", Neutral::Number(1.0)),
];

/// The one way to ask for several answers that a dialect has room for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Several {
    Never,
    BestOf,
    ReturnedSequences,
}

pub(crate) fn read(given: Fields<'_>, prompt: Prompt, several: Several) -> Result<Request, Error> {
    given.refuse_unsupported(&UNSUPPORTED)?;
    for (key, way) in [("best_of", Several::BestOf), ("num_return_sequences", Several::ReturnedSequences)] {
        if way != several {
            given.refuse_unsupported(&[(key, Neutral::Number(1.0))])?;
        }
    }
    let mut request = given.request(prompt)?;
    request.max_tokens = given.count("max_new_tokens", 1)?.or(given.count("max_tokens", 1)?);
    request.required_room = request.max_tokens.unwrap_or(0).min(CHECKED_NEW_TOKENS);
    request.stop = [given.strings("stop")?, given.strings("stop_sequences")?].concat();
    request.keep_stop = given.is_set("include_stop_str_in_output")?;
    request.ignore_eos = given.is_set("ignore_eos_token")? || given.is_set("ignore_eos")?;
    request.truncate = given.count("truncate", 1)?;
    request.constraint = constraint::typed(given, "grammar")?;
    Ok(request)
}

/// Makes the request greedy if `do_sample` is false, or absent where the dialect does not sample `by_default`.
pub(crate) fn heed_do_sample(request: &mut Request, given: Fields<'_>, by_default: bool) -> Result<(), Error> {
    let asked = given.flag("do_sample")?;
    request.sampling.do_sample = asked.unwrap_or(by_default);
    if !request.sampling.do_sample {
        (request.sampling.temperature, request.implied.temperature) = (Some(0.0), asked.is_none());
    }
    Ok(())
}

/// Without `do_sample`, the request is sampled if it has a temperature.
pub(crate) fn heed_do_sample_or_temperature(request: &mut Request, given: Fields<'_>) -> Result<(), Error> {
    let has_temperature = request.sampling.temperature.is_some();
    heed_do_sample(request, given, has_temperature)
}

/// What comes before each prompt's answer.
pub(crate) fn echoes(given: Fields<'_>, prompts: &[String]) -> Result<Vec<String>, Error> {
    Ok(if given.is_set("return_full_text")? { prompts.to_vec() } else { vec![String::new(); prompts.len()] })
}
