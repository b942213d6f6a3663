//! Makes a request ready to run. This can take a while, and so is kept off the threads that serve.

use std::sync::{Arc, OnceLock};

use tailrace_core::{Error, Request};

use crate::admission::{Limits, Place};
use crate::answer::Narrator;
use crate::grammar::{self, Compiler, GrammarMatcher, OutputCheck};
use crate::reply::Layout;
use crate::sampler::{self, Chooser, TokenRules};
use crate::scheduler::Sequence;
use crate::text::Text;

pub(crate) struct Reception {
    pub text: Arc<Text>,
    limits: Limits,
    compiler: OnceLock<Result<Compiler, Error>>,
}

impl Reception {
    pub fn new(text: Text, limits: Limits) -> Self {
        Self { text: Arc::new(text), limits, compiler: OnceLock::new() }
    }

    pub fn prepare(&self, mut request: Request, place: Place) -> Result<(Sequence, Narrator), Error> {
        let defaults = self.text.generation_defaults();
        sampler::settle(&mut request.sampling, defaults.sampling);
        let prompt = self.text.encode(&request, self.limits.max_len())?;
        sampler::fill_in(&mut request, defaults, prompt.ids.len());
        let max_len = self.limits.check(&prompt.ids, &request)?;
        let (matcher, check) = self.grammar(&request, &prompt.layout)?.unzip();
        let rules = TokenRules::new(defaults, &request, prompt.ids.len(), max_len);
        let chooser = Chooser::new(&request, prompt.ids.len(), self.text.end_ids(), matcher).with_rules(rules);
        let (sequence, updates) = Sequence::new(&prompt.ids, max_len, &request, chooser, place.clone());
        let check = check.filter(|check| !check.is_empty());
        Ok((sequence, Narrator::new(Arc::clone(&self.text), prompt, request, check, updates, place)))
    }

    fn grammar(&self, request: &Request, layout: &Layout) -> Result<Option<(GrammarMatcher, OutputCheck)>, Error> {
        if !grammar::is_needed(request, layout) {
            return Ok(None);
        }
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.text, self.limits.vocab_size));
        grammar::compile(compiler.as_ref().map_err(Error::clone)?, &self.text, request, layout).map(Some)
    }
}
