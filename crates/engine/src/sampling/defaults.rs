//! What a model's `generation_config.json` adds to a request.

use std::sync::Arc;

use tailrace_checkpoint::GenerationDefaults;
use tailrace_core::Request;

use super::logits_processor::LogitsProcessor;

/// Gives a request the model's stop strings and limit of length, where it has none of its own.
pub(crate) fn fill_in(request: &mut Request, defaults: &GenerationDefaults, prompt_len: usize) {
    // A stop string could cut a constrained answer short.
    if request.stop.is_empty() && request.constraint.is_none() {
        request.stop.clone_from(&defaults.stop_strings);
    }
    // A dialect's default length is no wish of the caller's, except where it asks for an answer that does not end.
    let has_limit = request.max_tokens.is_some() || request.max_length.is_some();
    if has_limit && (!request.implied.max_tokens || request.ignore_eos) {
        return;
    }
    // A prompt that leaves no room in `max_length` is still answered, since the context has room.
    let room = defaults.max_length.and_then(|length| length.checked_sub(prompt_len)).filter(|&room| room > 0);
    if let Some(limit) = defaults.max_new_tokens.or(room) {
        let limit = limit.max(request.min_tokens);
        request.max_tokens = Some(request.max_tokens.map_or(limit, |implied| implied.min(limit)));
    }
}

/// The model's rules for which tokens may come next in one sequence: transformers' logits processors of the same names.
pub(crate) struct TokenRules {
    defaults: Arc<GenerationDefaults>,
    prompt_len: usize,
    /// No end token comes while the sequence is shorter than this.
    min_len: usize,
    max_len: usize,
    /// The tokens that are ruled out at the present position.
    banned: Vec<u32>,
}

impl TokenRules {
    /// `None` if the model has no such rules.
    pub fn new(
        defaults: &Arc<GenerationDefaults>,
        request: &Request,
        prompt_len: usize,
        max_len: usize,
    ) -> Option<Self> {
        let min_len = match defaults.min_new_tokens {
            _ if request.min_tokens > 0 => 0,
            Some(count) => prompt_len.saturating_add(count),
            None => defaults.min_length,
        };
        let has_rules = min_len > prompt_len
            || defaults.no_repeat_ngram_size > 0
            || defaults.forced_bos_token_id.is_some()
            || !defaults.forced_eos_token_id.is_empty()
            || !defaults.suppress_tokens.is_empty()
            || !defaults.begin_suppress_tokens.is_empty()
            || !defaults.bad_words_ids.is_empty()
            || !defaults.sequence_bias.is_empty();
        has_rules.then(|| Self { defaults: Arc::clone(defaults), prompt_len, min_len, max_len, banned: Vec::new() })
    }

    /// This comes before the penalties.
    pub(super) fn bias(&self, logits: &mut LogitsProcessor<'_>, tokens: &[u32]) {
        for (sequence, bias) in &self.defaults.sequence_bias {
            if let Some(token) = completing_token(sequence, tokens) {
                logits.add(token, *bias);
            }
        }
    }

    /// This comes after a grammar's mask, and yields to it where the two together would leave no token.
    pub(super) fn restrict(&mut self, logits: &mut LogitsProcessor<'_>, tokens: &[u32], end_ids: &[u32]) {
        let Self { defaults, banned, .. } = self;
        let len = tokens.len();
        if len + 1 == self.max_len && logits.force(&defaults.forced_eos_token_id) {
            return;
        }
        if len == 1 && logits.force(defaults.forced_bos_token_id.as_slice()) {
            return;
        }

        banned.clear();
        banned.extend(&defaults.suppress_tokens);
        let has_forced_bos = self.prompt_len == 1 && defaults.forced_bos_token_id.is_some();
        if len == self.prompt_len + usize::from(has_forced_bos) {
            banned.extend(&defaults.begin_suppress_tokens);
        }
        if len < self.min_len {
            banned.extend(end_ids);
        }
        // An end token by itself is never a bad word.
        let bad_words = defaults.bad_words_ids.iter().filter(|word| !matches!(word[..], [id] if end_ids.contains(&id)));
        banned.extend(bad_words.filter_map(|word| completing_token(word, tokens)));
        if defaults.no_repeat_ngram_size > 0 {
            let ngrams = tokens.windows(defaults.no_repeat_ngram_size);
            banned.extend(ngrams.filter_map(|ngram| completing_token(ngram, tokens)));
        }
        logits.avoid(banned);
    }
}

/// The last token of `sequence`, if `tokens` end with all of its others.
fn completing_token(sequence: &[u32], tokens: &[u32]) -> Option<u32> {
    let (&last, before) = sequence.split_last()?;
    tokens.ends_with(before).then_some(last)
}
