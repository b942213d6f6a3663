//! Samples a token from logits, with the controls in the order that transformers has them.

mod defaults;
mod logits_processor;
mod masks;
mod multinomial;

use std::f32::consts::LOG2_E;

use tailrace_backend::{Draw, Filters, LogitEdits, Logits};
use tailrace_checkpoint::SamplingDefaults;
use tailrace_core::{Error, Request, Sampling};

pub(crate) use self::defaults::{TokenRules, fill_in};
use self::logits_processor::{LogitsProcessor, Occurrences};
pub(crate) use self::masks::{MaskThreads, PrefetchedMatcher};
use self::multinomial::Multinomial;

/// One worker's memory for sampling. Nothing in it lasts from one token to the next, so a panic cannot spoil it.
pub(crate) struct SamplerScratch {
    edits: LogitEdits,
    /// The logits, once the edits have been applied.
    edited: Vec<f32>,
    multinomial: Multinomial,
}

/// One sequence's settings for sampling, and the state that they need.
pub(crate) struct Sampler {
    sampling: Sampling,
    end_ids: Vec<u32>,
    prompt_len: usize,
    min_tokens: usize,
    occurrences: Occurrences,
    grammar: Option<PrefetchedMatcher>,
    rules: Option<TokenRules>,
}

/// Fills in what a request leaves open.
pub(crate) fn settle(sampling: &mut Sampling, defaults: SamplingDefaults) {
    let has_filter = sampling.top_k.is_some() || sampling.top_p.or(sampling.min_p).or(sampling.typical_p).is_some();
    let is_greedy = defaults.is_greedy && !sampling.do_sample && !has_filter;
    sampling.temperature = sampling.temperature.or(if is_greedy { Some(0.0) } else { defaults.temperature });
    sampling.top_k = sampling.top_k.or(defaults.top_k);
    sampling.top_p = sampling.top_p.or(defaults.top_p);
    sampling.min_p = sampling.min_p.or(defaults.min_p);
    sampling.typical_p = sampling.typical_p.or(defaults.typical_p);
    sampling.repetition_penalty = sampling.repetition_penalty.or(defaults.repetition_penalty);
}

/// An answer has a seed if, and only if, it is sampled. One that we choose fits a JSON number.
pub(crate) fn seed_for(sampling: &Sampling, given: Option<u64>) -> Option<u64> {
    (!sampling.is_greedy()).then(|| given.unwrap_or_else(|| fastrand::u64(..1 << 53)))
}

impl SamplerScratch {
    pub fn new(vocab_size: usize) -> Self {
        Self { edits: LogitEdits::default(), edited: vec![0.0; vocab_size], multinomial: Multinomial::new(vocab_size) }
    }
}

impl Sampler {
    pub fn new(request: &Request, prompt_len: usize, end_ids: &[u32], grammar: Option<PrefetchedMatcher>) -> Self {
        // A grammar ends its answer with an end token.
        let own = if request.ignore_eos && grammar.is_none() { &[] } else { end_ids };
        let end_ids = [own, &request.stop_token_ids].concat();
        Self {
            sampling: request.sampling.clone(),
            end_ids,
            prompt_len,
            min_tokens: request.min_tokens,
            occurrences: Occurrences::default(),
            grammar,
            rules: None,
        }
    }

    pub fn with_rules(self, rules: Option<TokenRules>) -> Self {
        Self { rules, ..self }
    }

    pub fn with_seed(mut self, seed: Option<u64>) -> Self {
        self.sampling.seed = seed;
        self
    }

    pub fn prefetch_mask(&self) {
        if let Some(grammar) = &self.grammar {
            grammar.prefetch();
        }
    }

    pub fn has_slow_masks(&self) -> bool {
        self.grammar.as_ref().is_some_and(PrefetchedMatcher::is_slow)
    }

    pub fn awaits_slow_mask(&self) -> bool {
        self.grammar.as_ref().is_some_and(|grammar| grammar.is_slow() && grammar.is_pending())
    }

    pub fn is_greedy(&self) -> bool {
        self.sampling.is_greedy()
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.end_ids.contains(&token)
    }

    fn is_too_short(&self, len: usize) -> bool {
        len < self.prompt_len.saturating_add(self.min_tokens)
    }

    fn processes_logits(&self, len: usize) -> bool {
        self.grammar.is_some()
            || self.rules.is_some()
            || self.is_too_short(len)
            || logits_processor::has_effect(&self.sampling)
    }

    /// Whether the token after `len` others is simply the one with the largest logit.
    pub fn takes_arg_max(&self, len: usize) -> bool {
        self.sampling.is_greedy() && !self.processes_logits(len)
    }

    /// Whether the logits of a step must come to the engine. A grammar cannot step back from a rejected draft token,
    /// and its first mask may depend on the likeliest token.
    pub fn needs_logits(&self, has_draft_tokens: bool) -> bool {
        self.grammar.as_ref().is_some_and(|grammar| has_draft_tokens || grammar.depends_on_logits())
    }

    /// The token after `tokens`, which go on from those of the last call. It depends on nothing but them, their logits and
    /// the seed, so it survives pre-emption and any batch.
    pub fn sample(&mut self, scratch: &mut SamplerScratch, logits: Logits<'_>, tokens: &[u32]) -> Result<u32, Error> {
        if !self.processes_logits(tokens.len()) {
            return Ok(self.draw(scratch, logits, tokens.len()));
        }
        let SamplerScratch { edits, edited, multinomial } = scratch;
        let vocab_size = edited.len();
        let mut apply = |edits: &LogitEdits| logits_processor::apply(edits, logits.values, edited);
        edits.clear();
        self.write_edits(LogitsProcessor { edits, vocab_size }, tokens, &mut apply)?;
        let arg_max = apply(edits);
        let token = multinomial.draw(edited, arg_max, self.filters(vocab_size, tokens.len()));
        self.accept(token).map(|()| token)
    }

    /// Says how a device is to draw what [`Sampler::sample`] would. Its token must then be [accepted](Sampler::accept).
    pub fn describe(&mut self, draw: &mut Draw, vocab_size: usize, tokens: &[u32]) -> Result<(), Error> {
        draw.filters = self.filters(vocab_size, tokens.len());
        let processor = LogitsProcessor { edits: &mut draw.edits, vocab_size };
        self.write_edits(processor, tokens, |_| unreachable!("a grammar that depends on logits has them"))
    }

    /// Forgets the draft tokens that draws were described after: all of `tokens` but the first `len`.
    pub fn rewind(&mut self, tokens: &[u32], len: usize) {
        self.occurrences.rewind(tokens, len);
    }

    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        match &mut self.grammar {
            Some(grammar) if !self.end_ids.contains(&token) => grammar.accept(token),
            _ => Ok(()),
        }
    }

    /// `likeliest` gives the token that is the likeliest after some edits.
    fn write_edits(
        &mut self,
        mut processor: LogitsProcessor<'_>,
        tokens: &[u32],
        likeliest: impl FnOnce(&LogitEdits) -> u32,
    ) -> Result<(), Error> {
        self.sampling.logit_bias.iter().for_each(|(&token, &bias)| processor.add(token, bias));
        if let Some(rules) = &self.rules {
            rules.bias(&mut processor, tokens);
        }
        if logits_processor::penalises(&self.sampling) {
            self.occurrences.catch_up(tokens, self.prompt_len);
        }
        processor.penalise(&self.sampling, &self.occurrences);
        let mask = self.grammar.as_mut().map(|grammar| grammar.mask(|| likeliest(processor.edits))).transpose()?;
        if let Some(mask) = &mask {
            processor.keep_only(mask.allowed.as_slice());
        }
        if self.is_too_short(tokens.len()) || mask.is_some_and(|mask| mask.awaits_answer) {
            processor.avoid(&self.end_ids);
        }
        if let Some(rules) = &mut self.rules {
            rules.restrict(&mut processor, tokens, &self.end_ids);
        }
        Ok(())
    }

    /// The filters for the token after `len` others. Those that would keep every token are left out.
    pub fn filters(&self, vocab_size: usize, len: usize) -> Filters {
        let Sampling { temperature, top_k, top_p, min_p, typical_p, seed, .. } = self.sampling;
        Filters {
            scale: Some(LOG2_E / temperature.unwrap_or(1.0)).filter(|scale| scale.is_finite()),
            top_k: top_k.filter(|k| (1..vocab_size).contains(k)),
            top_p: top_p.filter(|&share| share < 1.0),
            min_p: min_p.filter(|&share| share > 0.0),
            typical_p: typical_p.filter(|&share| share < 1.0),
            uniform: multinomial::uniform(seed.unwrap_or_default(), len as u64),
        }
    }

    /// Draws from the logits as they are, as is done for a draft token.
    pub fn draw(&self, scratch: &mut SamplerScratch, logits: Logits<'_>, len: usize) -> u32 {
        scratch.multinomial.draw(logits.values, logits.arg_max, self.filters(logits.values.len(), len))
    }
}

/// The ids of the `count` largest logits, largest first.
pub(crate) fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::new();
    let mut threshold = if count == 0 { return best } else { f32::NEG_INFINITY };
    for (id, &logit) in (0..).zip(logits) {
        if logit > threshold {
            best.truncate(count - 1);
            best.insert(best.partition_point(|&other| logits[other as usize] >= logit), id);
            if best.len() == count {
                threshold = logits[best[count - 1] as usize];
            }
        }
    }
    best
}

#[cfg(test)]
mod tests;
