//! One answer's place in its grammars.

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use tailrace_core::Error;

use super::compiler::summary;

/// The grammar of reasoning: free text, its closing marker, and the line ends that may follow.
pub(super) struct ReasoningMatcher {
    pub matcher: Matcher,
    /// The prompt has not opened the reasoning, so the model may go straight to its answer.
    pub is_optional: bool,
}

/// Follows every reading of the tokens so far, and allows whatever any of them does.
///
/// One grammar with alternatives would not do. llguidance's lexer takes the longest match and never goes back, so the
/// head of a call, `{"name"`, would swallow the brace with which an answer in JSON begins.
pub(crate) struct GrammarMatcher {
    /// The reasoning's grammar, until the answer has begun.
    reasoning: Option<Matcher>,
    /// The forms that the answer may still take. They see no token of the reasoning.
    answers: Vec<Matcher>,
    /// The forms that the tokens so far fit if they are the answer itself, while they may also be optional reasoning.
    unreasoned: Vec<Matcher>,
    is_at_start: bool,
}

/// llguidance's own `clone` shares one lexer behind a lock, on which one answer would wait for another's slow mask.
impl Clone for GrammarMatcher {
    fn clone(&self) -> Self {
        let copies = |matchers: &[Matcher]| matchers.iter().map(Matcher::deep_clone).collect();
        Self {
            reasoning: self.reasoning.as_ref().map(Matcher::deep_clone),
            answers: copies(&self.answers),
            unreasoned: copies(&self.unreasoned),
            is_at_start: self.is_at_start,
        }
    }
}

impl GrammarMatcher {
    pub(super) fn new(reasoning: Option<ReasoningMatcher>, answers: Vec<Matcher>) -> Self {
        let is_optional = reasoning.as_ref().is_some_and(|reasoning| reasoning.is_optional);
        let unreasoned = if is_optional { answers.clone() } else { Vec::new() };
        Self { reasoning: reasoning.map(|reasoning| reasoning.matcher), answers, unreasoned, is_at_start: true }
    }

    /// Whether the answer is still to come, so that nothing should end it.
    pub fn awaits_answer(&self) -> bool {
        self.reasoning.is_some() && self.unreasoned.is_empty()
    }

    /// Whether the next call of `allowed` may ask for the likeliest token.
    pub fn depends_on_logits(&self) -> bool {
        self.is_at_start && !self.unreasoned.is_empty()
    }

    /// The tokens that may come next. `likeliest` gives the one that the model would write if it were free.
    pub fn allowed(&mut self, likeliest: impl FnOnce() -> u32) -> Result<SimpleVob, Error> {
        // Ruling out what a model wants to say must not push it into reasoning that it would not have begun.
        if std::mem::take(&mut self.is_at_start)
            && !self.unreasoned.is_empty()
            && let Some(reasoning) = &mut self.reasoning
            && !mask(reasoning)?.is_allowed(likeliest())
        {
            self.reasoning = None;
            self.unreasoned.clear();
        }
        let may_answer = self.may_answer()?;
        let answers = self.answers.iter_mut().filter(|_| may_answer);
        let mut masks = self.reasoning.iter_mut().chain(&mut self.unreasoned).chain(answers).map(mask);
        let first = masks.next().unwrap_or_else(|| Err(Error::bug()))?;
        masks.try_fold(first, |mut union, mask| {
            union.or(&mask?);
            Ok(union)
        })
    }

    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        let may_answer = self.may_answer()?;
        if let Some(reasoning) = &mut self.reasoning {
            advance(&mut self.unreasoned, token)?;
            if takes(reasoning, token)? {
                // Once the reasoning has closed, that is what the tokens were.
                if self.may_answer()? {
                    self.unreasoned.clear();
                }
                return Ok(());
            }
            self.reasoning = None;
            if !may_answer {
                self.answers = std::mem::take(&mut self.unreasoned);
                return Ok(());
            }
        }
        match &mut self.answers[..] {
            [only] => only.consume_token(token).map_err(broken),
            _ => advance(&mut self.answers, token),
        }
    }

    fn may_answer(&mut self) -> Result<bool, Error> {
        self.reasoning
            .as_mut()
            .map_or(Ok(true), |reasoning| Ok(reasoning.is_stopped() || reasoning.is_accepting().map_err(broken)?))
    }
}

fn mask(matcher: &mut Matcher) -> Result<SimpleVob, Error> {
    matcher.compute_mask_or_eos().map_err(broken)
}

/// Moves past `token` if the grammar allows it.
fn takes(matcher: &mut Matcher, token: u32) -> Result<bool, Error> {
    Ok(!matcher.is_stopped() && matcher.try_consume_tokens(&[token]).map_err(broken)? == 1)
}

/// Moves each grammar past `token`, and drops those that do not allow it.
fn advance(matchers: &mut Vec<Matcher>, token: u32) -> Result<(), Error> {
    for index in (0..matchers.len()).rev() {
        if !takes(&mut matchers[index], token)? {
            matchers.remove(index);
        }
    }
    Ok(())
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the schema, pattern or grammar could not be followed: {}", summary(error)))
}
