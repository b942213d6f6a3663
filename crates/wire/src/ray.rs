//! The batch of Ray Serve's GPT-J example: `[{"text": ...}]` in, `[{"responses": ...}]` out, prompts included.

use serde_json::{Value, json};
use tailrace_core::{Error, Prompt};

use crate::choices::{MAX_ANSWERS, check_copies, for_each, texts};
use crate::fields::Fields;
use crate::{Call, Dialect, controls, document, parameters};

const TEMPERATURE: f32 = 0.9;
/// With the prompt.
const LENGTH: usize = 100;

/// A row may have parameters of its own beside its `text`.
pub(crate) fn read(rows: &[Value]) -> Result<Call, Error> {
    let (mut requests, mut echoes) = (Vec::new(), Vec::new());
    for row in rows {
        let (prompts, row) = (texts("text", &row["text"])?, Fields::of("a row", row)?);
        let row = row.or(row.object("parameters")?);
        echoes.extend(parameters::echoes(row, &prompts, true)?);
        if echoes.len() > MAX_ANSWERS {
            return Err(Error::invalid(format!("a batch may have at most {MAX_ANSWERS} texts")));
        }
        let mut shared = parameters::read(row, Prompt::Tokens(Vec::new()), &["return_full_text"])?;
        // Here both limits hold.
        shared.max_length = row.count("max_length", 1)?;
        if !parameters::has_limit(row) {
            (shared.max_length, shared.max_tokens, shared.implied.max_tokens) = (Some(LENGTH), Some(LENGTH), true);
        }
        shared.implied.temperature = shared.sampling.temperature.is_none();
        shared.sampling.temperature.get_or_insert(TEMPERATURE);
        controls::heed_do_sample(&mut shared, row, true)?;
        // Each row gets its share of the limit.
        check_copies(row, &shared, MAX_ANSWERS, 1)?;
        requests.extend(for_each(row, &shared, prompts.into_iter().map(Prompt::Text).collect())?);
    }
    Ok(document::call(Dialect::Text, requests, move |answers| {
        echoes
            .iter()
            .zip(answers)
            .map(|(echo, answer)| json!({"responses": format!("{echo}{}", answer.text())}))
            .collect()
    }))
}
