//! Rotary position settings, in every spelling that transformers has used.

use std::f32::consts::TAU;

use super::MAX_CONTEXT;
use crate::{Config, Error};

pub(super) struct Rope {
    pub frequencies: Vec<f32>,
    pub context: usize,
}

/// Computed in f32, as transformers does: at far positions the rounding shows in the logits.
pub(super) fn read(config: &Config, head_dim: usize, mut context: usize) -> Result<Rope, Error> {
    if !head_dim.is_multiple_of(2) {
        return Err(config.error(format!("rotary positions need an even head size; got {head_dim}")));
    }
    let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
    let nested_theta = |key| config.section(key)?.map_or(Ok(None), |section| section.positive("rope_theta"));
    let theta = nested_theta("rope_scaling")?.or(nested_theta("rope_parameters")?).or(config.positive("rope_theta")?);
    let unscaled = |pair: usize| 1.0 / theta.unwrap_or(10_000.0).powf((2 * pair) as f32 / head_dim as f32);
    let mut frequencies: Vec<f32> = (0..head_dim / 2).map(unscaled).collect();
    let Some(section) = section else { return Ok(Rope { frequencies, context }) };

    let kind: Option<String> = section.optional("rope_type")?.or(section.optional("type")?);
    let number = |key| section.positive(key)?.ok_or_else(|| section.error(format!("the RoPE scaling lacks `{key}`")));
    match kind.as_deref() {
        None if section.value("factor").is_some() => return Err(section.error("the RoPE scaling lacks `rope_type`")),
        None | Some("default") => {}
        Some("linear") => {
            let factor = number("factor")?;
            frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            // With this type, `max_position_embeddings` is the length before scaling.
            context = ((context as f32 * factor) as usize).clamp(context, MAX_CONTEXT);
        }
        Some("llama3") => {
            let (factor, trained) = (number("factor")?, number("original_max_position_embeddings")?);
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            for frequency in &mut frequencies {
                // Pairs that turned often during training stay; slow ones are stretched; the rest are blended.
                let turns = trained / (TAU / *frequency);
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
            }
        }
        Some(other) => {
            return Err(
                section.error(format!("the RoPE type `{other}` is not supported; supported: default, linear, llama3"))
            );
        }
    }
    Ok(Rope { frequencies, context })
}
