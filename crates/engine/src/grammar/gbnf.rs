//! Translates GBNF, the grammar syntax of llama.cpp and vLLM, into llguidance's Lark.
//!
//! Whatever has no recursion becomes a terminal. The lexer runs those as automata, where the parser would take a step
//! for each character of each token in the vocabulary.

use std::collections::HashMap;
use std::fmt::Write;

use tailrace_core::Error;

use super::compiler::unusable;
use super::lark::literal;

const ROOT: &str = "root";
const MAX_NESTING: usize = 128;

pub(super) fn is_gbnf(source: &str) -> bool {
    source.lines().any(|line| line.trim_start().trim_start_matches(is_name_character).trim_start().starts_with("::="))
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}

enum Expr<'a> {
    /// A string or a class of characters, in Lark.
    Characters(String),
    /// A token of the vocabulary, in Lark.
    Token(String),
    Rule(&'a str),
    Sequence(Vec<Expr<'a>>),
    Choice(Vec<Expr<'a>>),
    /// This is written in Lark, with its operator.
    Repeat(Box<Expr<'a>>, String),
}

pub(super) fn to_lark(source: &str) -> Result<String, Error> {
    let mut parser = Parser { rest: source, nesting: 0 };
    let rules = parser.rules().map_err(|expected| {
        let line = source[..source.len() - parser.rest.len()].matches('\n').count() + 1;
        unusable(format!("line {line} of the grammar needs {expected}"))
    })?;
    let mut writer = Writer { rules: &rules, ids: HashMap::new(), regular: HashMap::new(), lark: String::new() };
    let start = writer.reference(ROOT)?;
    Ok(format!("start: {start}\n{}", writer.lark))
}

struct Parser<'a> {
    rest: &'a str,
    nesting: usize,
}

/// The error is what should have come next.
type Parsed<T> = Result<T, &'static str>;

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Parsed<HashMap<&'a str, Expr<'a>>> {
        let mut rules = HashMap::new();
        self.skip_space();
        while !self.rest.is_empty() {
            let name = self.take_while(is_name_character);
            self.skip_space();
            if name.is_empty() || !self.take("::=") {
                return Err("a rule, as `name ::= ...`");
            }
            rules.insert(name, self.choice()?);
        }
        Ok(rules)
    }

    fn choice(&mut self) -> Parsed<Expr<'a>> {
        let mut alternatives = vec![self.sequence()?];
        while self.take("|") {
            alternatives.push(self.sequence()?);
        }
        Ok(Expr::Choice(alternatives))
    }

    fn sequence(&mut self) -> Parsed<Expr<'a>> {
        let mut items = Vec::new();
        self.skip_space();
        while !self.is_at_end_of_sequence() {
            let mut item = self.atom()?;
            self.skip_space();
            for depth in 0.. {
                let Some(operator) = self.operator()? else { break };
                if depth == MAX_NESTING {
                    return Err("fewer repetitions of one item");
                }
                item = Expr::Repeat(Box::new(item), operator);
                self.skip_space();
            }
            items.push(item);
        }
        Ok(Expr::Sequence(items))
    }

    fn is_at_end_of_sequence(&self) -> bool {
        let begins_rule = self.rest.trim_start_matches(is_name_character).trim_start().starts_with("::=");
        self.rest.is_empty() || self.rest.starts_with(['|', ')']) || begins_rule
    }

    fn atom(&mut self) -> Parsed<Expr<'a>> {
        if self.take("\"") {
            let mut text = String::new();
            while !self.take("\"") {
                text.push(self.character()?);
            }
            Ok(Expr::Characters(literal(&text)))
        } else if self.take("[") {
            self.class()
        } else if self.take(".") {
            Ok(Expr::Characters("/(?s:.)/".to_owned()))
        } else if self.take("(") {
            self.nesting += 1;
            if self.nesting > MAX_NESTING {
                return Err("at most 128 levels of parentheses");
            }
            let inner = self.choice()?;
            self.nesting -= 1;
            if self.take(")") { Ok(inner) } else { Err("a closing parenthesis") }
        } else if self.take("<[") {
            let id = self.take_while(|character| character.is_ascii_digit());
            if self.take("]>") { Ok(Expr::Token(format!("<[{id}]>"))) } else { Err("a token's id, as `<[7]>`") }
        } else {
            match self.take_while(is_name_character) {
                "" => Err("a string, a class of characters, a rule's name, a token's id or a parenthesis"),
                name => Ok(Expr::Rule(name)),
            }
        }
    }

    fn class(&mut self) -> Parsed<Expr<'a>> {
        let mut class = if self.take("^") { "^".to_owned() } else { String::new() };
        while !self.take("]") {
            _ = write!(class, "\\x{{{:x}}}", self.character()? as u32);
            if !self.rest.starts_with("-]") && self.take("-") {
                _ = write!(class, "-\\x{{{:x}}}", self.character()? as u32);
            }
        }
        Ok(Expr::Characters(format!("/[{class}]/")))
    }

    /// One character of a string or a class, perhaps escaped.
    fn character(&mut self) -> Parsed<char> {
        let first = self.next().ok_or("a closing quote or bracket")?;
        if first != '\\' {
            return Ok(first);
        }
        let num_digits = match self.next() {
            Some('n') => return Ok('\n'),
            Some('r') => return Ok('\r'),
            Some('t') => return Ok('\t'),
            Some(mark) if mark.is_ascii_punctuation() => return Ok(mark),
            Some('x') => 2,
            Some('u') => 4,
            Some('U') => 8,
            _ => return Err(r"one of the escapes \n, \r, \t, \xXX, \uXXXX and \UXXXXXXXX"),
        };
        let digits = String::from_iter((0..num_digits).map_while(|_| self.next()));
        u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32).ok_or("a character's code in hexadecimal")
    }

    fn operator(&mut self) -> Parsed<Option<String>> {
        if let Some(operator) = ["*", "+", "?"].into_iter().find(|operator| self.take(operator)) {
            return Ok(Some(operator.to_owned()));
        }
        if !self.take("{") {
            return Ok(None);
        }
        let counts = self.take_while(|character| character.is_ascii_digit() || matches!(character, ',' | ' '));
        if self.take("}") { Ok(Some(format!("{{{}}}", counts.replace(' ', "")))) } else { Err("counts, as `{1,5}`") }
    }

    /// Comments too.
    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.take("#") {
            self.take_while(|character| character != '\n');
            self.rest = self.rest.trim_start();
        }
    }

    fn next(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let first = characters.next();
        self.rest = characters.as_str();
        first
    }

    fn take(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|it| !is_wanted(it)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}

struct Writer<'a> {
    rules: &'a HashMap<&'a str, Expr<'a>>,
    /// The Lark name of each rule that has been reached.
    ids: HashMap<&'a str, String>,
    /// Whether a rule can be a terminal. One that is still being looked into cannot: it has led back to itself.
    regular: HashMap<&'a str, bool>,
    lark: String,
}

impl<'a> Writer<'a> {
    /// The Lark name of a rule, which is defined when it is first reached.
    fn reference(&mut self, name: &'a str) -> Result<String, Error> {
        if let Some(id) = self.ids.get(name) {
            return Ok(id.clone());
        }
        let body = self.rules.get(name).ok_or_else(|| unusable(format!("the grammar has no rule `{name}`")))?;
        let is_regular = self.is_regular(&Expr::Rule(name));
        // Lark tells a terminal from a rule by its case.
        let id = format!("{}{}", if is_regular { "TERMINAL" } else { "rule" }, self.ids.len());
        self.ids.insert(name, id.clone());
        let body = self.write(body, is_regular)?;
        _ = writeln!(self.lark, "{id}: {body}");
        Ok(id)
    }

    fn is_regular(&mut self, expr: &Expr<'a>) -> bool {
        match expr {
            Expr::Characters(_) => true,
            Expr::Token(_) => false,
            Expr::Sequence(parts) | Expr::Choice(parts) => parts.iter().all(|part| self.is_regular(part)),
            Expr::Repeat(inner, _) => self.is_regular(inner),
            Expr::Rule(name) => self.regular.get(name).copied().unwrap_or_else(|| {
                self.regular.insert(name, false);
                let is_regular = self.rules.get(name).is_some_and(|body| self.is_regular(body));
                self.regular.insert(name, is_regular);
                is_regular
            }),
        }
    }

    fn write(&mut self, expr: &Expr<'a>, is_in_terminal: bool) -> Result<String, Error> {
        Ok(match expr {
            Expr::Characters(lark) | Expr::Token(lark) => lark.clone(),
            Expr::Rule(name) => self.reference(name)?,
            Expr::Repeat(inner, operator) => format!("({}){operator}", self.write(inner, is_in_terminal)?),
            Expr::Choice(parts) => format!("({})", self.write_all(parts, is_in_terminal)?.join(" | ")),
            Expr::Sequence(parts) if parts.is_empty() => literal(""),
            Expr::Sequence(parts) if is_in_terminal => self.write_all(parts, true)?.join(" "),
            Expr::Sequence(parts) => self.write_with_terminals(parts)?,
        })
    }

    fn write_all(&mut self, parts: &[Expr<'a>], is_in_terminal: bool) -> Result<Vec<String>, Error> {
        parts.iter().map(|part| self.write(part, is_in_terminal)).collect()
    }

    /// A rule's sequence. Each run of items that have no recursion becomes one terminal, because the lexer takes the
    /// longest match of a terminal and would leave nothing for a next one that begins alike.
    fn write_with_terminals(&mut self, mut parts: &[Expr<'a>]) -> Result<String, Error> {
        let mut items = Vec::new();
        while let [first, ..] = parts {
            let run = parts.iter().take_while(|part| self.is_regular(part)).count();
            if run == 0 {
                items.push(self.write(first, false)?);
            } else {
                let body = self.write_all(&parts[..run], true)?.join(" ");
                let id = format!("RUN{}", self.lark.len());
                _ = writeln!(self.lark, "{id}: {body}");
                items.push(id);
            }
            parts = &parts[run.max(1)..];
        }
        Ok(items.join(" "))
    }
}
