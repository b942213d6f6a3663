//! A model that has nothing but a chat template and a small vocabulary, and writes what a test wishes.

use std::collections::BTreeSet;
use std::sync::Arc;

use fancy_regex::Regex;
use serde_json::{Map, Value, json};
use tailrace_checkpoint::TextFiles;
use tailrace_core::{Answer, Error, Piece, Request};

use super::{Layout, Symbol, known};
use crate::grammar::{self, Compiler, GrammarMatcher, OutputCheck};
use crate::input::lanes::Caller;
use crate::reply::ReplyParser;
use crate::text::Text;

pub(crate) const END: &str = "<|eos|>";

/// Real vocabularies have the tags of their templates in each of these ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Markup {
    SpelledOut,
    Added,
    Special,
}

impl Markup {
    pub const ALL: [Self; 3] = [Self::SpelledOut, Self::Added, Self::Special];
}

pub(crate) struct Model {
    tokens: Vec<String>,
    pub text: Text,
    compiler: Compiler,
}

impl Model {
    /// The vocabulary has a token for each character, a few that straddle the edge of a tag, and the template's tags.
    pub fn new(template: &str, markup: Markup) -> Self {
        let others = BTreeSet::from_iter(template.chars().chain("é水".chars()).filter(|it| !it.is_ascii()));
        let characters = ('\t'..='\n').chain(' '..='~').chain(others).map(String::from);
        let mut tokens = Vec::from_iter(characters.chain([">\n", "{\"", "\"}"].map(String::from)));
        let vocabulary = Map::from_iter(tokens.iter().enumerate().map(|(id, token)| (token.clone(), id.into())));

        let tag = Regex::new(r#"<[^\s<>{}=']*[|｜_][^\s<>{}=']*>|</?think>|\[/?[A-Z_]{4,}\]"#).unwrap();
        let is_end = |token: &str| token == END || known::END_TOKENS.contains(&token);
        let tags = tag.find_iter(template).map(|tag| tag.unwrap().as_str());
        let tags = tags.filter(|tag| markup != Markup::SpelledOut || is_end(tag));
        let mut added = Vec::new();
        for token in BTreeSet::from_iter(tags.chain([END])) {
            added.push(json!({
                "id": tokens.len(), "content": token, "special": is_end(token) || markup == Markup::Special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }));
            tokens.push(token.to_owned());
        }
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        let files = TextFiles {
            tokenizer: json!({"added_tokens": added, "decoder": {"type": "Fuse"}, "model": model}).to_string(),
            chat_template: Some(template.to_owned()),
            special_tokens: [("eos_token", END), ("bos_token", "")].map(|(a, b)| (a.to_owned(), b.to_owned())).into(),
            ..TextFiles::default()
        };
        let text = Text::new(files).unwrap();
        Self { compiler: Compiler::new(&text, tokens.len()).unwrap(), tokens, text }
    }

    pub fn prompt(&self, request: &Request) -> Result<String, Error> {
        Ok(self.text.encode(request, usize::MAX)?.text.unwrap())
    }

    pub fn layout(&self, request: &Request) -> Result<Layout, Error> {
        Ok(self.text.encode(request, usize::MAX)?.layout)
    }

    pub fn compile(&self, request: &Request) -> Result<(GrammarMatcher, OutputCheck), Error> {
        grammar::compile(&self.compiler, &self.text, request, &self.layout(request)?, &Caller::new(&Arc::new(())))
    }

    /// The tokens with which `text` begins, the longest first.
    fn fitting(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::from_iter((0..self.tokens.len() as u32).filter(|&id| text.starts_with(self.token(id))));
        ids.sort_by_key(|&id| std::cmp::Reverse(self.token(id).len()));
        ids
    }

    fn token(&self, id: u32) -> &str {
        &self.tokens[id as usize]
    }

    fn spell(&self, id: u32) -> Vec<Symbol> {
        match self.text.is_special(id) {
            true => vec![Symbol::Special(self.token(id).into())],
            false => self.token(id).chars().map(Symbol::Char).collect(),
        }
    }

    pub fn symbols(&self, mut text: &str) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        while !text.is_empty() {
            let id = self.fitting(text)[0];
            symbols.extend(self.spell(id));
            text = &text[self.token(id).len()..];
        }
        symbols
    }

    /// The parsed `reply`. `None` if that depends on where it is cut.
    pub fn read(&self, request: &Request, reply: &str) -> Option<Answer> {
        let (layout, symbols) = (self.layout(request).unwrap(), self.symbols(reply));
        let whole = parse(&layout, request, [&symbols[..]]);
        let in_two = (0..=symbols.len()).map(|at| parse(&layout, request, [&symbols[..at], &symbols[at..]]));
        let mut cut = in_two.chain([parse(&layout, request, symbols.chunks(1).chain([&[][..]]))]);
        cut.all(|answer| summary(&answer) == summary(&whole)).then_some(whole)
    }

    /// The answer, if the grammar lets the model write `wish` and end there, and it passes the check.
    pub fn write(&self, request: &Request, wish: &str) -> Result<Answer, Option<Error>> {
        let (mut matcher, check) = self.compile(request)?;
        let mut symbols = Vec::new();
        let mut rest = &*format!("{wish}{END}");
        loop {
            let fitting = self.fitting(rest);
            let allowed = matcher.allowed(|| fitting[0])?;
            // Only a special token can stand for itself.
            let choices = &fitting[..if self.text.is_special(fitting[0]) { 1 } else { fitting.len() }];
            let &id = choices.iter().find(|&&id| allowed.is_allowed(id)).ok_or(None)?;
            if self.text.end_ids().contains(&id) {
                break;
            }
            matcher.accept(id)?;
            symbols.extend(self.spell(id));
            rest = &rest[self.token(id).len()..];
        }
        let answer = parse(&self.layout(request)?, request, [&symbols[..]]);
        check.run(&answer, false)?;
        Ok(answer)
    }

    /// The [`summary`] of what the model writes, or `None` if the grammar rules the wish out.
    #[track_caller]
    pub fn parts(&self, request: &Request, wish: &str) -> Option<String> {
        self.write(request, wish).map_err(|error| assert_eq!(error, None, "{wish}")).ok().as_ref().map(summary)
    }

    /// An answer of tokens that are drawn at random from those that the grammar allows, with a liking for `closings`.
    /// `None` if it does not end soon.
    pub fn babble(&self, request: &Request, closings: &[&str], seed: u64) -> Option<Answer> {
        let (mut matcher, _) = self.compile(request).unwrap();
        let (mut rng, mut symbols) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut rest = "";
        for _ in 0..2000 {
            let mut allowed = matcher.allowed(|| 2).unwrap().to_list();
            allowed.retain(|id| !matcher.awaits_answer() || !self.text.end_ids().contains(id));
            // Left to chance, a string between tags would never end.
            let wish = closings[rng.usize(..closings.len())];
            if rest.is_empty() && rng.usize(..8) == 0 {
                rest = wish;
            }
            let wished = self.fitting(rest).into_iter().find(|id| allowed.contains(id));
            rest = wished.map_or("", |id| &rest[self.token(id).len()..]);
            let id = wished.or(rng.choice(allowed)).unwrap();
            if self.text.end_ids().contains(&id) {
                return Some(parse(&self.layout(request).unwrap(), request, [&symbols[..]]));
            }
            matcher.accept(id).unwrap();
            symbols.extend(self.spell(id));
        }
        None
    }
}

pub(crate) fn parse<'a>(layout: &Layout, request: &Request, chunks: impl IntoIterator<Item = &'a [Symbol]>) -> Answer {
    let mut parser = ReplyParser::new(layout.clone(), request);
    let mut chunks = chunks.into_iter().peekable();
    let mut pieces = Vec::new();
    while let Some(chunk) = chunks.next() {
        let mut piece = Piece::default();
        parser.feed(chunk.iter().cloned());
        let stop = parser.parse(true, chunks.peek().is_none(), &mut piece);
        pieces.push(piece);
        if stop.is_some() {
            break;
        }
    }
    Answer { pieces, ..Answer::default() }
}

/// `reasoning|text|calls`. Arguments that are valid JSON are written compactly.
pub(crate) fn summary(answer: &Answer) -> String {
    let compact = |text: &str| serde_json::from_str::<Value>(text).map_or(text.to_owned(), |value| value.to_string());
    let calls = answer.tool_calls();
    assert!(calls.iter().enumerate().all(|(index, call)| call.index == index && call.id.len() == 9));
    let calls = Vec::from_iter(calls.iter().map(|call| format!("{}{}", call.name, compact(&call.arguments))));
    format!("{}|{}|{}", answer.reasoning(), answer.text(), calls.join(" "))
}
