//! Infers the markup around the parts of the assistant's turn: its header, its reasoning, its text and its end.

use serde_json::json;
use tailrace_core::Message;

use super::THINKING_SWITCHES;
use super::probe::{ANSWER, Probe, SAMPLE, THOUGHT};
use super::words::{split_common_prefix, split_common_suffix};
use crate::syntax::{Marker, ReasoningSyntax, TextSyntax, Vocabulary};

pub(super) struct Turn<'a> {
    vocabulary: &'a Vocabulary,
    /// What stands between the question and all that the model writes.
    header: String,
    /// What opens the reasoning, and what closes it.
    reasoning: Option<[String; 2]>,
    /// The reasoning is a message of its own, which ends as any other does.
    is_reasoning_a_message: bool,
    text_opening: String,
    /// What follows the text of a chat's last turn.
    ending: String,
}

impl<'a> Turn<'a> {
    /// `known_reasoning` is for a template that does not write reasoning between tags itself.
    pub fn infer(probe: &Probe<'a>, known_reasoning: Option<[&str; 2]>) -> Self {
        let vocabulary = probe.vocabulary;
        let split = |turns: Option<String>, text| turns?.split_once(text).map(|(a, b)| [a, b].map(str::to_owned));
        let answer = Message::new("assistant", ANSWER);
        let [last, ending] = split(probe.turns(std::slice::from_ref(&answer)), ANSWER).unwrap_or_default();
        // Many templates write empty reasoning in the last turn alone.
        let earlier = split(probe.turns(&[answer.clone(), Message::new("user", SAMPLE)]), ANSWER);
        let plain = earlier.map_or(last, |[before, _]| before);

        let mut header = probe.generation_prompt([]).unwrap_or_default();
        let switched_off = probe.generation_prompt(THINKING_SWITCHES.map(|name| (name.to_owned(), false.into())));
        header.truncate(split_common_prefix(&header, &switched_off.unwrap_or_default(), vocabulary).0.len());
        let mut turn = Self {
            vocabulary,
            header,
            reasoning: None,
            is_reasoning_a_message: false,
            text_opening: String::new(),
            ending,
        };

        let mut reasoned = answer;
        reasoned.extra.insert("reasoning".to_owned(), THOUGHT.into());
        let around = split(split(probe.turns(&[reasoned]), ANSWER).map(|[before, _]| before), THOUGHT);
        let in_tags = around.as_ref().and_then(|[before, between]| tag_pair(before, between, vocabulary));
        turn.reasoning = in_tags.or(known_reasoning).map(|pair| pair.map(str::to_owned));
        if let Some([before, between]) = around.as_ref().filter(|_| turn.reasoning.is_none()) {
            turn.reasoning = turn.reasoning_as_message(before, between, &plain);
            turn.is_reasoning_a_message = true;
        }
        turn.text_opening = turn.lead(&plain).trim_end().to_owned();
        turn
    }

    /// The markers of reasoning that is a message of its own, from what stands `before` it and `between` it and the text.
    fn reasoning_as_message(&mut self, before: &str, between: &str, plain: &str) -> Option<[String; 2]> {
        // A prompt that always opens the reasoning has more than the header.
        self.header.truncate(split_common_prefix(&self.header, plain, self.vocabulary).0.len());
        let opening = self.lead(before);
        let (_, text_opening) = split_common_suffix(self.lead(plain), between, self.vocabulary);
        let shown = if self.lead(plain).contains(opening.trim()) { "" } else { text_opening };
        let (closing, _) = split_common_suffix(between, shown, self.vocabulary);
        Some([opening, closing].map(str::to_owned)).filter(|pair| pair.iter().all(|it| !it.trim().is_empty()))
    }

    /// What the model writes of `markup`, which leads from the question to the first text or call of a turn.
    fn lead<'t>(&self, markup: &'t str) -> &'t str {
        let [opening, closing] = self.reasoning.as_ref().map_or([""; 2], |pair| pair.each_ref().map(|it| it.trim()));
        if let Some((_, after)) = markup.rsplit_once(closing).filter(|_| !closing.is_empty()) {
            return after;
        }
        let (shared, mut rest) = split_common_prefix(markup, &self.header, self.vocabulary);
        // Command R+'s prompt has a system turn between the question and the header's last word.
        let unshared = split_common_prefix(&self.header, shared, self.vocabulary).1.trim();
        if let Some(last) = self.vocabulary.words(unshared).last() {
            rest = rest.strip_prefix(last).unwrap_or(rest);
        }
        rest.trim_start().strip_prefix(opening).filter(|_| !opening.is_empty()).unwrap_or(rest)
    }

    /// What the model writes of a rendered turn that has no reasoning, up to its end token.
    pub fn reply(&self, turn: &str) -> Option<String> {
        let (start, end) = (turn.find(SAMPLE)?, turn.rfind(SAMPLE)?);
        let mut tail = &turn[end..];
        // What closes a text is no part of the turn's end, even where calls close with the same words.
        if self.text_closing().is_none() || self.vocabulary.find_end(tail).is_none() {
            tail = split_common_suffix(tail, &self.ending, self.vocabulary).0;
        }
        let tail = &tail[..self.vocabulary.find_end(tail).unwrap_or(tail.len())];
        Some([self.lead(&turn[..start]), &turn[start..end], tail].concat())
    }

    /// `markup` without the end of the reasoning, for templates that show the text beside a call as reasoning.
    pub fn past_reasoning<'t>(&self, markup: &'t str) -> &'t str {
        let tags = self.reasoning.as_ref().filter(|_| !self.is_reasoning_a_message);
        tags.and_then(|[_, closing]| markup.trim_start().strip_prefix(closing.trim())).unwrap_or(markup)
    }

    /// What leads from one message of the turn to the next, if the turn is a series of them.
    pub fn message_break(&self) -> Option<&str> {
        let has_messages = self.is_reasoning_a_message && !self.text_opening.trim().is_empty();
        self.reasoning.as_ref().filter(|_| has_messages).map(|[_, closing]| closing.as_str())
    }

    pub fn reasoning_syntax(&self) -> Option<ReasoningSyntax> {
        self.reasoning.as_ref().map(|[opening, closing]| ReasoningSyntax::new([opening, closing], self.vocabulary))
    }

    /// The markup that the model writes after its text, and before its end token.
    fn text_closing(&self) -> Option<&str> {
        let has_opening = !self.text_opening.trim().is_empty();
        let end = self.vocabulary.find_end(&self.ending).or(has_opening.then_some(self.ending.len()))?;
        let closing = self.ending[..end].trim();
        self.vocabulary.is_tag(self.vocabulary.words(closing).first()?).then_some(closing)
    }

    pub fn text_syntax(&self, probe: &Probe<'_>) -> TextSyntax {
        let closing = self.text_closing().map(|closing| Marker::new(closing, self.vocabulary));
        if self.text_opening.trim().is_empty() {
            return TextSyntax { openings: Vec::new(), closing };
        }
        // Muse has another opening for the text before a call.
        let with_call = probe.calls(ANSWER, &[&json!({})]).unwrap_or_default();
        let before_call = with_call.split_once(ANSWER).map(|(before, _)| self.lead(before).trim_end());
        let is_other = |it: &&str| !it.contains(SAMPLE) && !["", self.text_opening.trim()].contains(&it.trim());
        let openings = [&*self.text_opening].into_iter().chain(before_call.filter(is_other));
        TextSyntax { openings: openings.map(|opening| Marker::new(opening, self.vocabulary)).collect(), closing }
    }
}

/// The tag that ends `before` and the one that begins `after`, if the second closes the first.
fn tag_pair<'a>(before: &'a str, after: &'a str, vocabulary: &Vocabulary) -> Option<[&'a str; 2]> {
    let opening = *vocabulary.words(before.trim_end()).last()?;
    let closing = *vocabulary.words(after.trim_start()).first()?;
    let is_pair = closing.replacen('/', "", 1) == opening || closing.replacen("END", "START", 1) == opening;
    (is_pair && opening != closing && vocabulary.is_tag(opening)).then_some([opening, closing])
}
