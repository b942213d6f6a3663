//! Chooses a token from logits, with the controls in the order that transformers has them.

mod adjust;
mod defaults;
mod draw;

use tailrace_core::{Error, Request, Sampling};
use tailrace_model::{Logits, SamplingDefaults};

use self::adjust::{Adjuster, Occurrences};
pub(crate) use self::defaults::{TokenRules, fill_in};
use self::draw::Drawer;
use crate::grammar::GrammarMatcher;

/// Working memory, which all sequences share. Nothing in it lasts from one token to the next, so a panic cannot spoil it.
pub(crate) struct Sampler {
    adjuster: Adjuster,
    drawer: Drawer,
}

/// One sequence's rules.
pub(crate) struct Chooser {
    sampling: Sampling,
    end_ids: Vec<u32>,
    prompt_len: usize,
    min_tokens: usize,
    occurrences: Occurrences,
    grammar: Option<GrammarMatcher>,
    rules: Option<TokenRules>,
}

/// Fills in what a request leaves open. It then has a seed if, and only if, it is sampled.
pub(crate) fn settle(sampling: &mut Sampling, defaults: SamplingDefaults) {
    let has_filter = sampling.top_k.is_some() || sampling.top_p.or(sampling.min_p).or(sampling.typical_p).is_some();
    let is_greedy = defaults.is_greedy && !sampling.do_sample && !has_filter;
    sampling.temperature = sampling.temperature.or(if is_greedy { Some(0.0) } else { defaults.temperature });
    sampling.top_k = sampling.top_k.or(defaults.top_k);
    sampling.top_p = sampling.top_p.or(defaults.top_p);
    sampling.min_p = sampling.min_p.or(defaults.min_p);
    sampling.typical_p = sampling.typical_p.or(defaults.typical_p);
    sampling.repetition_penalty = sampling.repetition_penalty.or(defaults.repetition_penalty);
    sampling.seed = (!sampling.is_greedy()).then(|| sampling.seed.unwrap_or_else(|| fastrand::u64(..1 << 53)));
}

impl Sampler {
    pub fn new(vocab_size: usize) -> Self {
        Self { adjuster: Adjuster::new(vocab_size), drawer: Drawer::new(vocab_size) }
    }
}

impl Chooser {
    pub fn new(request: &Request, prompt_len: usize, end_ids: &[u32], grammar: Option<GrammarMatcher>) -> Self {
        // A grammar ends its answer with an end token.
        let own = if request.ignore_eos && grammar.is_none() { &[] } else { end_ids };
        let end_ids = [own, &request.stop_token_ids].concat();
        let (sampling, min_tokens) = (request.sampling.clone(), request.min_tokens);
        Self { sampling, end_ids, prompt_len, min_tokens, occurrences: Occurrences::default(), grammar, rules: None }
    }

    pub fn with_rules(self, rules: Option<TokenRules>) -> Self {
        Self { rules, ..self }
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.end_ids.contains(&token)
    }

    fn is_too_short(&self, len: usize) -> bool {
        len < self.prompt_len.saturating_add(self.min_tokens)
    }

    fn adjusts(&self, len: usize) -> bool {
        self.grammar.is_some() || self.rules.is_some() || self.is_too_short(len) || adjust::has_effect(&self.sampling)
    }

    /// Whether the token after `len` others is simply the one with the largest logit.
    pub fn takes_arg_max(&self, len: usize) -> bool {
        self.sampling.is_greedy() && !self.adjusts(len)
    }

    /// The token after `tokens`, which go on from those of the last call. It depends on nothing but them, their logits and
    /// the seed, so it survives pre-emption and any batch.
    pub fn choose(&mut self, sampler: &mut Sampler, logits: Logits<'_>, tokens: &[u32]) -> Result<u32, Error> {
        if !self.adjusts(tokens.len()) {
            return Ok(self.guess(sampler, logits, tokens.len()));
        }
        let Sampler { adjuster, drawer } = sampler;
        adjuster.begin(logits.values, &self.sampling);
        if let Some(rules) = &self.rules {
            rules.bias(adjuster, tokens);
        }
        if adjust::penalises(&self.sampling) {
            self.occurrences.catch_up(tokens, self.prompt_len);
            adjuster.penalise(&self.sampling, &self.occurrences);
        }
        if let Some(grammar) = &mut self.grammar {
            let allowed = grammar.allowed(|| adjuster.arg_max())?;
            adjuster.keep_only(allowed.as_slice());
        }
        if self.is_too_short(tokens.len()) || self.grammar.as_ref().is_some_and(GrammarMatcher::awaits_answer) {
            adjuster.avoid(&self.end_ids);
        }
        if let Some(rules) = &mut self.rules {
            rules.restrict(adjuster, tokens, &self.end_ids);
        }
        let token = drawer.draw(adjuster.values(), adjuster.arg_max(), &self.sampling, tokens.len());
        match &mut self.grammar {
            Some(grammar) if !self.end_ids.contains(&token) => grammar.accept(token).map(|()| token),
            _ => Ok(token),
        }
    }

    /// The draw alone, as a draft makes it.
    pub fn guess(&self, sampler: &mut Sampler, logits: Logits<'_>, len: usize) -> u32 {
        sampler.drawer.draw(logits.values, logits.arg_max, &self.sampling, len)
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
