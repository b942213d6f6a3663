//! Makes a request ready to run. This can take a while, and so is kept off the threads that serve.

use std::sync::{Arc, OnceLock};

use tailrace_core::{Error, Request};

use crate::admission::{Limits, Place};
use crate::answer::Narrator;
use crate::grammar::{self, Grammars, Guide};
use crate::reply::{Reasoning, THINK};
use crate::sampler::{self, Chooser, TokenRules};
use crate::scheduler::Sequence;
use crate::text::{Encoded, Text};

pub(crate) struct Reception {
    pub text: Arc<Text>,
    limits: Limits,
    grammars: OnceLock<Result<Grammars, Error>>,
}

impl Reception {
    pub fn new(text: Text, limits: Limits) -> Self {
        Self { text: Arc::new(text), limits, grammars: OnceLock::new() }
    }

    pub fn prepare(&self, mut request: Request, place: Place) -> Result<(Sequence, Narrator), Error> {
        let defaults = self.text.generation_defaults();
        sampler::settle(&mut request.sampling, defaults.sampling);
        let mut prompt = self.text.encode(&request, self.limits.max_len())?;
        sampler::fill_in(&mut request, defaults, prompt.ids.len());
        let max_len = self.limits.check(&prompt.ids, &request)?;
        let guide = self.guide(&request, &mut prompt)?;
        let rules = TokenRules::new(defaults, &request, prompt.ids.len(), max_len);
        let chooser = Chooser::new(&request, prompt.ids.len(), self.text.end_ids(), guide).with_rules(rules);
        let (sequence, updates) = Sequence::new(&prompt.ids, max_len, &request, chooser, place.clone());
        Ok((sequence, Narrator::new(Arc::clone(&self.text), prompt, request, updates, place)))
    }

    /// A grammar leaves no room for reasoning, unless the prompt has begun some, which one token then ends.
    fn guide(&self, request: &Request, prompt: &mut Encoded) -> Result<Option<Guide>, Error> {
        let Some(grammar) = grammar::of(request, prompt.call_form, &self.text)? else { return Ok(None) };
        if !grammar::demands_call(request) {
            prompt.call_form = None;
        }
        let after = self.text.id_of(THINK[1]).filter(|_| prompt.reasoning == Reasoning::Begun);
        if after.is_none() {
            prompt.reasoning = Reasoning::Never;
        }
        let grammars = self.grammars.get_or_init(|| Grammars::new(&self.text, self.limits.vocab_size));
        grammars.as_ref().map_err(Error::clone)?.guide(grammar, after).map(Some)
    }
}
