//! Prepares a request to a language model: its prompt's tokens, its grammar, and a sampler for each answer.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use tailrace_core::{Error, Request};

use super::lanes::{Caller, Work};
use super::{Answers, Prepared, landmarks};
use crate::admission::{AdmissionPermit, Limits};
use crate::cache::{PrefixChain, PrefixExtras};
use crate::grammar::{self, Compiler, OutputCheck};
use crate::output::{OutputProcessor, SharedPrompt};
use crate::sampling::{self, MaskThreads, PrefetchedMatcher, Sampler, TokenRules};
use crate::sequence::{Goal, Sequence};
use crate::text::{Encoded, Text};

pub(crate) struct GeneratorInput {
    pub text: Arc<Text>,
    limits: Limits,
    caches_prefixes: bool,
    /// Counts the prompts that are cached for their own answers alone.
    num_private_prompts: AtomicU64,
    compiler: OnceLock<Result<Compiler, Error>>,
    mask_threads: MaskThreads,
}

/// A request whose prompt has been tokenised and found to fit.
struct Tokenised {
    request: Request,
    prompt: Encoded,
    prefixes: PrefixChain,
    /// The length, prompt included, at which an answer must end.
    max_len: usize,
}

impl GeneratorInput {
    pub fn new(text: Text, limits: Limits, caches_prefixes: bool, mask_threads: MaskThreads) -> Self {
        Self {
            text: Arc::new(text),
            limits,
            caches_prefixes,
            num_private_prompts: AtomicU64::new(0),
            compiler: OnceLock::new(),
            mask_threads,
        }
    }

    pub async fn prepare(self: Arc<Self>, Answers { request, each }: Answers) -> Result<Prepared, Error> {
        request.validate()?;
        let input = Arc::clone(&self);
        let num_answers = each.len();
        let tokenised = Work::on_prompt(&request).run(move |_| input.tokenise(request, num_answers)).await?;
        if !grammar::is_needed(&tokenised.request, &tokenised.prompt.layout) {
            return Ok(self.spread(tokenised, None, each));
        }
        let work = Work::on_grammar(&tokenised.request);
        work.run(move |caller| {
            let grammar = self.compile(&tokenised, caller)?;
            Ok(self.spread(tokenised, Some(grammar), each))
        })
        .await
    }

    fn tokenise(&self, mut request: Request, num_answers: usize) -> Result<Tokenised, Error> {
        let defaults = self.text.generation_defaults();
        sampling::settle(&mut request.sampling, defaults.sampling);
        let prompt = self.text.encode(&request, self.limits.max_len())?;
        sampling::fill_in(&mut request, defaults, prompt.ids.len());
        let max_len = self.limits.check(&prompt.ids, &request)?;

        let extras = (self.caches_prefixes || num_answers > 1).then(|| PrefixExtras {
            cache_salt: request.cache_salt.as_deref(),
            private_to: (!self.caches_prefixes).then(|| self.num_private_prompts.fetch_add(1, Ordering::Relaxed)),
        });
        let mut prefixes = PrefixChain::new(extras, &prompt.ids);
        if self.limits.is_recurrent && self.caches_prefixes {
            prefixes.landmarks = landmarks::find(&self.text, &request, &prompt.ids, self.limits.max_len());
        }
        Ok(Tokenised { request, prompt, prefixes, max_len })
    }

    fn compile(&self, tokenised: &Tokenised, caller: &Caller) -> Result<(PrefetchedMatcher, OutputCheck), Error> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.text, self.limits.vocab_size));
        let compiler = compiler.as_ref().map_err(Error::clone)?;
        let (matcher, check) =
            grammar::compile(compiler, &self.text, &tokenised.request, &tokenised.prompt.layout, caller)?;
        caller.check()?;
        Ok((PrefetchedMatcher::new(matcher, self.mask_threads.clone()), check))
    }

    /// Makes a sequence and a stream for each answer.
    fn spread(
        &self,
        Tokenised { request, prompt, prefixes, max_len }: Tokenised,
        grammar: Option<(PrefetchedMatcher, OutputCheck)>,
        answers: Vec<(Option<u64>, AdmissionPermit)>,
    ) -> Prepared {
        let (matcher, check) = grammar.unzip();
        let shared = Arc::new(SharedPrompt {
            text: Arc::clone(&self.text),
            request,
            prompt,
            check: check.filter(|check| !check.is_empty()),
            reports_cached_tokens: self.caches_prefixes,
        });
        let SharedPrompt { request, prompt, .. } = &*shared;
        let prepare = |(given_seed, permit): (Option<u64>, AdmissionPermit)| {
            let seed = sampling::seed_for(&request.sampling, given_seed);
            let rules = TokenRules::new(self.text.generation_defaults(), request, prompt.ids.len(), max_len);
            let sampler = Sampler::new(
                request,
                prompt.ids.len(),
                self.text.end_ids(),
                matcher.as_ref().map(PrefetchedMatcher::fork),
            );
            let goal = Goal::Generate { sampler: Box::new(sampler.with_seed(seed).with_rules(rules)), max_len };
            let (sequence, updates) = Sequence::new(&prompt.ids, prefixes.clone(), goal, request, permit.clone());
            (sequence, OutputProcessor::new(Arc::clone(&shared), seed, updates, permit).into_stream())
        };
        answers.into_iter().map(prepare).collect()
    }
}
