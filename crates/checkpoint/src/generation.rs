//! What a model's `generation_config.json` asks of its answers.
//!
//! Every field of transformers' `GenerationConfig` is honoured, harmless or refused. Any other key is one that
//! transformers does not act on.

use serde_json::Value;

use crate::{Config, Error, Files};

pub(crate) const GENERATION_FILE: &str = "generation_config.json";
const END_IDS: &str = "eos_token_id";

/// transformers' own `max_length`. Old releases wrote it into the files that they saved, where it is nobody's wish.
const LIBRARY_MAX_LENGTH: usize = 20;
/// transformers' own `top_k`, which they wrote into `config.json` likewise.
const LIBRARY_TOP_K: usize = 50;

#[derive(Clone, Copy)]
enum Treatment {
    /// [`GenerationDefaults`] has it, or the end tokens do.
    Honoured,
    /// It cannot change which tokens an answer has.
    Harmless,
    /// Refused, unless it is false or empty.
    Refused,
    /// Refused, unless it is this number, at which it does nothing.
    RefusedUnless(f64),
}

const FIELDS: [(Treatment, &[&str]); 8] = [
    (
        Treatment::Honoured,
        &[
            "bad_words_ids",
            "begin_suppress_tokens",
            "do_sample",
            END_IDS,
            "forced_bos_token_id",
            "forced_eos_token_id",
            "max_length",
            "max_new_tokens",
            "min_length",
            "min_new_tokens",
            "min_p",
            "no_repeat_ngram_size",
            "repetition_penalty",
            "sequence_bias",
            "stop_strings",
            "suppress_tokens",
            "temperature",
            "top_k",
            "top_p",
            "typical_p",
        ],
    ),
    // These say how transformers computes, not what.
    (
        Treatment::Harmless,
        &[
            "cache_config",
            "cache_implementation",
            "compile_config",
            "continuous_batching_config",
            "disable_compile",
            "low_memory",
            "max_cache_len",
            "prefill_chunk_size",
            "remove_invalid_values",
            "renormalize_logits",
            "use_cache",
        ],
    ),
    // These set up its speculation.
    (
        Treatment::Harmless,
        &[
            "assistant_confidence_threshold",
            "assistant_early_exit",
            "assistant_ensemble_weight",
            "assistant_lookbehind",
            "is_assistant",
            "max_matching_ngram_size",
            "num_assistant_tokens",
            "num_assistant_tokens_schedule",
            "prompt_lookup_num_tokens",
            "speculation_type",
            "target_lookbehind",
            "use_mtp",
        ],
    ),
    // These shape its input and output, which a request does here.
    (
        Treatment::Harmless,
        &[
            "_from_model_config",
            "bos_token_id",
            "decoder_start_token_id",
            "num_return_sequences",
            "output_attentions",
            "output_hidden_states",
            "output_logits",
            "output_scores",
            "pad_token_id",
            "return_dict_in_generate",
            "transformers_version",
        ],
    ),
    // These count only in a beam search, which `num_beams` would have to ask for.
    (Treatment::Harmless, &["diversity_penalty", "early_stopping", "length_penalty", "num_beam_groups"]),
    (
        Treatment::Refused,
        &[
            "constraints",
            "dola_layers",
            "exponential_decay_length_penalty",
            "force_words_ids",
            "max_time",
            "token_healing",
            "top_h",
            "watermarking_config",
        ],
    ),
    (Treatment::RefusedUnless(0.0), &["encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"]),
    (Treatment::RefusedUnless(1.0), &["encoder_repetition_penalty", "guidance_scale", "num_beams"]),
];

/// What a request gets where it does not say otherwise.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationDefaults {
    pub sampling: SamplingDefaults,
    pub max_new_tokens: Option<usize>,
    /// Counts the prompt too.
    pub max_length: Option<usize>,
    pub min_new_tokens: Option<usize>,
    /// Counts the prompt too.
    pub min_length: usize,
    pub stop_strings: Vec<String>,
    /// Never generated.
    pub suppress_tokens: Vec<u32>,
    /// Never an answer's first token.
    pub begin_suppress_tokens: Vec<u32>,
    /// The last token of each is never generated after the others.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// The last token of each gets its bias after the others.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// No run of this many tokens comes twice. 0 is off.
    pub no_repeat_ngram_size: usize,
    /// What follows a prompt of one token.
    pub forced_bos_token_id: Option<u32>,
    /// One of these ends an answer that reaches its length.
    pub forced_eos_token_id: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    /// The file says `do_sample: false`.
    pub is_greedy: bool,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

/// The generation settings of a model, from whichever file has them.
pub(crate) struct GenerationConfig(Config);

impl GenerationConfig {
    /// As in transformers, `config.json` stands in only where there is no `generation_config.json`.
    pub fn read(source: &Files) -> Result<Self, Error> {
        if let Some(config) = source.optional_config(GENERATION_FILE)? {
            return Ok(Self(config));
        }
        let mut config = source.config_or_empty("config.json")?;
        if let Some(text_config) = config.section("text_config")? {
            config = config.with_defaults(text_config.fields().clone().into());
        }
        for (key, library_default) in [("do_sample", Value::from(false)), ("top_k", LIBRARY_TOP_K.into())] {
            // A `top_k` beside `do_sample: true` is meant.
            if config.value(key) == Some(&library_default) && !config.flag("do_sample")? {
                config = config.without(key);
            }
        }
        Ok(Self(config))
    }

    pub fn refuse_unsupported(&self) -> Result<(), Error> {
        let Self(config) = self;
        for (treatment, keys) in FIELDS {
            for (key, value) in keys.iter().filter_map(|key| Some((key, config.value(key)?))) {
                let is_idle = match treatment {
                    Treatment::Honoured | Treatment::Harmless => true,
                    Treatment::Refused => value == false || value.as_array().is_some_and(Vec::is_empty),
                    // Contrastive search takes the place of greedy decoding alone.
                    Treatment::RefusedUnless(_) if *key == "penalty_alpha" && config.flag("do_sample")? => true,
                    Treatment::RefusedUnless(idle) => value.as_f64() == Some(idle),
                };
                if !is_idle {
                    let fix = "remove it from this file, in a copy of the model's folder";
                    return Err(config
                        .error(format!("`{key}` would change the answers, and is not supported; {fix}"))
                        .into());
                }
            }
        }
        Ok(())
    }

    pub fn end_ids(&self) -> Result<Vec<u32>, Error> {
        end_ids(&self.0)
    }

    pub fn defaults(&self) -> Result<GenerationDefaults, Error> {
        let Self(config) = self;
        let mut stop_strings: Vec<String> = config.one_or_many("stop_strings")?;
        stop_strings.retain(|stop| !stop.is_empty());
        let limit = |key| config.optional::<usize>(key).map(|limit| limit.filter(|&limit| limit > 0));
        Ok(GenerationDefaults {
            sampling: self.sampling()?,
            max_new_tokens: limit("max_new_tokens")?,
            max_length: limit("max_length")?.filter(|&length| length != LIBRARY_MAX_LENGTH),
            min_new_tokens: config.optional("min_new_tokens")?,
            min_length: config.optional::<i64>("min_length")?.map_or(0, |length| length.try_into().unwrap_or(0)),
            stop_strings,
            suppress_tokens: config.one_or_many("suppress_tokens")?,
            begin_suppress_tokens: config.one_or_many("begin_suppress_tokens")?,
            bad_words_ids: config.optional("bad_words_ids")?.unwrap_or_default(),
            sequence_bias: config.optional("sequence_bias")?.unwrap_or_default(),
            no_repeat_ngram_size: config.optional("no_repeat_ngram_size")?.unwrap_or(0),
            forced_bos_token_id: config.optional("forced_bos_token_id")?,
            forced_eos_token_id: config.one_or_many("forced_eos_token_id")?,
        })
    }

    fn sampling(&self) -> Result<SamplingDefaults, Error> {
        let Self(config) = self;
        let within = |key: &str, most: f32| match config.optional::<f32>(key)? {
            Some(value) if !(0.0..=most).contains(&value) => {
                Err(config.error(format!("`{key}` must be from 0 to {most}; got {value}")))
            }
            value => Ok(value),
        };
        Ok(SamplingDefaults {
            is_greedy: config.optional("do_sample")? == Some(false),
            temperature: within("temperature", 100.0)?,
            top_k: config.optional::<i64>("top_k")?.map(|count| count.try_into().unwrap_or(0)),
            top_p: within("top_p", 1.0)?,
            min_p: within("min_p", 1.0)?,
            typical_p: within("typical_p", 1.0)?,
            repetition_penalty: config.positive("repetition_penalty")?,
        })
    }
}

pub(crate) fn end_ids(config: &Config) -> Result<Vec<u32>, Error> {
    Ok(config.one_or_many(END_IDS)?)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// `tests/reference/generation.py` listed them.
    #[test]
    fn every_field_that_transformers_has_is_decided() {
        let theirs: BTreeSet<&str> = serde_json::from_str(include_str!("../tests/generation_fields.json")).unwrap();
        let ours = BTreeSet::from_iter(FIELDS.iter().flat_map(|(_, keys)| keys.iter().copied()));
        assert_eq!(ours, theirs);
    }
}
