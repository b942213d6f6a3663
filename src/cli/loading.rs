//! Opens a model to be served, and says what that took.

use std::time::Instant;

use anyhow::Result;
use indicatif::HumanBytes;
use tailrace::{ModelInfo, Options};
use tailrace_open::flags::targets::Target;
use tailrace_server::Served;

use super::note;

pub fn open(target: Target, options: &Options) -> Result<Served> {
    let began = Instant::now();
    let served = target.open(options)?;
    match served.model.model() {
        ModelInfo { id, context: Some(context), device, memory: Some(memory), .. } => {
            let (seconds, model, cache) = (
                began.elapsed().as_secs_f64(),
                HumanBytes(memory.model_bytes as u64),
                HumanBytes(memory.cache_bytes as u64),
            );
            note(format_args!("Loaded {id} in {seconds:.1} s ({device}; context of {context} tokens)"));
            note(format_args!("It takes {model} of memory, and up to {cache} more for its KV cache"));
        }
        ModelInfo { id, .. } => note(format_args!("Passing requests on to {id}")),
    }
    Ok(served)
}
