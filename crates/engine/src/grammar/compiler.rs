//! Compiles Lark grammars for a model's vocabulary, within limits on the work that they may cause.

use std::fmt::Display;
use std::sync::Arc;
use std::thread;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Logger, Matcher, ParserFactory};
use tailrace_core::Error;

use crate::input::lanes::Caller;
use crate::text::Text;

/// The largest size of a schema, a pattern, a grammar, a list of choices, or all tools together.
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// A schema's references are followed by recursion, up to 50,000 of them. Only the used part of the stack takes memory.
const DEEP_STACK_BYTES: usize = 512 << 20;
const QUOTED_CHARS: usize = 300;

/// How many tokens a rehearsal writes.
const REHEARSED_TOKENS: usize = 100;
/// An answer may take this many times the work that its rehearsal was allowed.
const REHEARSAL_MARGIN: usize = 8;

/// llguidance's own limits break off answers to modest schemas, such as one of 510 optional properties. These allow
/// about half a second for a token, and [`super::schema`] and [`Compiler::rehearse`] refuse what would come near them.
fn answer_limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: 200_000,
        step_max_items: 16_000_000,
        initial_lexer_fuel: 8_000_000,
        step_lexer_fuel: 8_000_000,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

fn rehearsal_limits() -> ParserLimits {
    let limits = answer_limits();
    ParserLimits {
        max_items_in_row: limits.max_items_in_row / REHEARSAL_MARGIN,
        step_max_items: limits.step_max_items / REHEARSAL_MARGIN,
        step_lexer_fuel: limits.step_lexer_fuel / REHEARSAL_MARGIN as u64,
        max_lexer_states: limits.max_lexer_states / REHEARSAL_MARGIN,
        ..limits
    }
}

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.0.greedy_tokenize(bytes)
    }

    /// No cut is canonical, so that the model chooses even how a forced text is cut into tokens.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// A compiler takes a moment to make for a large vocabulary, so it is made when it is first needed.
pub(crate) struct Compiler {
    factory: ParserFactory,
    end_ids: Vec<u32>,
}

impl Compiler {
    pub fn new(text: &Text, vocab_size: usize) -> Result<Self, Error> {
        let end_ids = Vec::from_iter(text.end_ids().iter().copied().filter(|&id| (id as usize) < vocab_size));
        let &first_end = end_ids
            .first()
            .ok_or_else(|| Error::invalid("this model has no end token, which a constrained answer needs"))?;
        let spelled = |id: u32| match text.is_special(id) || end_ids.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], text.spelling(id)].concat(),
            false if text.spelling(id).contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            false => text.spelling(id).to_vec(),
        };
        let words = Vec::from_iter((0..vocab_size as u32).map(spelled));
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size as u32, first_end), &words).with_eos_tokens(&end_ids);
        let mut factory = ParserFactory::new_simple(&(Arc::new(Vocabulary(trie)) as TokEnv)).map_err(unusable)?;
        factory.quiet();
        Ok(Self { factory, end_ids })
    }

    pub(super) fn compile(&self, source: String) -> Result<Matcher, Error> {
        let mut matcher = self.matcher(source, answer_limits())?;
        // Some faults of a grammar show only in its first mask.
        matcher.compute_mask_or_eos().map_err(unusable)?;
        Ok(matcher)
    }

    /// Writes a random answer under tighter limits. What a pattern or a grammar costs shows only once it is under way,
    /// and one that is too costly must be refused before the real answer begins.
    pub(super) fn rehearse(&self, source: String, caller: &Caller) -> Result<(), Error> {
        let too_costly = |_| {
            let limits = rehearsal_limits();
            unusable(format!(
                "it can match a text in too many ways, and passes the limit of {} lexer steps or {} parser items for a \
                token, or {} lexer states in all; lower the counts of its repetitions",
                limits.step_lexer_fuel, limits.step_max_items, limits.max_lexer_states,
            ))
        };
        let mut matcher = self.matcher(source, rehearsal_limits())?;
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..REHEARSED_TOKENS {
            caller.check()?;
            let mut allowed = matcher.compute_mask_or_eos().map_err(too_costly)?.to_list();
            allowed.retain(|id| !self.end_ids.contains(id));
            let Some(token) = rng.choice(allowed) else { break };
            matcher.consume_token(token).map_err(too_costly)?;
        }
        Ok(())
    }

    fn matcher(&self, source: String, limits: ParserLimits) -> Result<Matcher, Error> {
        check_size(&source)?;
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(source));
        let parser = self.factory.create_parser_from_init_ext(
            grammar,
            Logger::new(0, 0),
            InferenceCapabilities::default(),
            limits,
        );
        Ok(Matcher::new(Ok(parser.map_err(unusable)?)))
    }
}

pub(super) fn check_size(source: &str) -> Result<(), Error> {
    match source.len() > MAX_GRAMMAR_BYTES {
        true => Err(unusable(format!("as a grammar, it is over the limit of {} MiB", MAX_GRAMMAR_BYTES >> 20))),
        false => Ok(()),
    }
}

/// Runs work that recurses as deeply as a schema's references go.
pub(super) fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(DEEP_STACK_BYTES).spawn_scoped(scope, work);
        worker.map_err(unusable)?.join().map_err(|_| unusable("it is too large or too tangled; simplify it"))?
    })
}

/// The first line of a library's message.
pub(super) fn summary(error: impl Display) -> String {
    let text = error.to_string();
    // llguidance reports a table that has overflowed as a panic, whose text tells a user nothing.
    if text.starts_with("panic") {
        return "it has too many different parts; simplify it".to_owned();
    }
    text.lines().next().unwrap_or_default().chars().take(QUOTED_CHARS).collect()
}

pub(super) fn unusable(error: impl Display) -> Error {
    Error::invalid(format!("the schema, pattern or grammar cannot be used: {}", summary(error)))
}
