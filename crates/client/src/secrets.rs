//! The credentials that are sent, so that they can be struck out of whatever an endpoint echoes.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use percent_encoding::percent_decode_str;
use regex::Regex;
use reqwest::Url;
use reqwest::header::HeaderMap;
use tailrace_core::Error;

const HIDDEN: &str = "(hidden)";
/// A shorter secret is struck out only as a whole word. A shorter value is no secret, unless its name says so.
const SHORT: usize = 6;
const SECRET_NAMES: [&str; 7] = ["key", "token", "secret", "pass", "pwd", "auth", "sig"];
const PUBLIC_HEADERS: [&str; 4] =
    ["content-type", "accept", "x-amzn-sagemaker-target-variant", "x-amzn-sagemaker-inference-component"];
const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";

#[derive(Default)]
pub struct Secrets {
    texts: BTreeSet<String>,
    /// It finds any of them, and is built when it is first needed.
    pattern: OnceLock<Option<Regex>>,
}

fn decoded(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

impl Secrets {
    /// `others` are in the body.
    pub(crate) fn new(url: Option<&Url>, headers: &HeaderMap, others: &[String]) -> Self {
        let mut secrets = Self::default();
        if let Some(url) = url {
            secrets.add_login(&decoded(url.username()), &decoded(url.password().unwrap_or_default()));
            for pair in url.query().unwrap_or_default().split('&') {
                let (name, value) = pair.split_once('=').unwrap_or(("", pair));
                secrets.add_named(name, &decoded(value));
            }
        }
        for (name, value) in headers.iter().filter(|(name, _)| !PUBLIC_HEADERS.contains(&name.as_str())) {
            secrets.add_header(name.as_str(), &String::from_utf8_lossy(value.as_bytes()));
        }
        others.iter().for_each(|secret| secrets.add(secret));
        secrets
    }

    pub(crate) fn with(&self, secret: &str) -> Self {
        let mut secrets = Self { texts: self.texts.clone(), pattern: OnceLock::new() };
        secrets.add(secret);
        secrets
    }

    pub(crate) fn contains(&self, secret: &str) -> bool {
        self.texts.contains(secret)
    }

    fn add(&mut self, secret: &str) {
        if !secret.trim().is_empty() {
            self.texts.insert(secret.trim().to_owned());
        }
    }

    fn add_named(&mut self, name: &str, value: &str) {
        let name = name.to_lowercase();
        if value.len() >= SHORT || SECRET_NAMES.iter().any(|word| name.contains(word)) {
            self.add(value);
        }
    }

    fn add_login(&mut self, user: &str, password: &str) {
        if user.is_empty() && password.is_empty() {
            return;
        }
        let login = format!("{user}:{password}");
        self.add(&STANDARD_NO_PAD.encode(&login));
        self.add(&login);
        // Some services take their key as the user's name, with any password or none.
        self.add(if password.is_empty() { user } else { password });
        self.add_named("", user);
    }

    fn add_header(&mut self, name: &str, value: &str) {
        if name == "cookie" || name == CUSTOM_ATTRIBUTES {
            for pair in value.split([';', ',']).map(str::trim) {
                let (name, value) = pair.split_once('=').unwrap_or(("", pair));
                self.add_named(name, value);
            }
            return;
        }
        // A scheme, such as `Bearer`, may come before the credential.
        let credential = value.trim().rsplit(' ').next().unwrap_or_default();
        self.add_named(name, credential);
        self.add_named(name, value.strip_prefix("Bearer ").unwrap_or(value));
        if value.starts_with("Basic ")
            && let Ok(login) = STANDARD.decode(credential)
            && let Some((user, password)) = String::from_utf8_lossy(&login).split_once(':')
        {
            self.add_login(user, password);
        }
    }

    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.texts.is_empty() {
            return text.into();
        }
        let build = || {
            // Of two that begin alike, the longer must be tried first.
            let longest_first = self.texts.iter().rev().map(|secret| pattern_of(secret));
            Regex::new(&Vec::from_iter(longest_first).join("|")).ok()
        };
        match self.pattern.get_or_init(build) {
            Some(pattern) => pattern.replace_all(text, HIDDEN),
            // The secrets are too long to search for, so nothing is shown.
            None => HIDDEN.into(),
        }
    }

    pub(crate) fn hide_in(&self, error: &Error) -> Error {
        let hidden = Error::new(error.kind(), self.hide(error.message()));
        match error.code() {
            Some(code) => hidden.with_code(self.hide(code)),
            None => hidden,
        }
    }
}

/// Matches a secret as it is, and as a URL, JSON, HTML or Python would spell it.
fn pattern_of(secret: &str) -> String {
    let spelled = String::from_iter(secret.chars().map(spellings));
    let edge = |end: Option<char>| match end {
        Some(end) if end.is_ascii_alphanumeric() && secret.len() < SHORT => r"(?-u:\b)",
        _ => "",
    };
    format!("{}{spelled}{}", edge(secret.chars().next()), edge(secret.chars().last()))
}

fn spellings(character: char) -> String {
    if character.is_ascii_alphanumeric() {
        return character.to_string();
    }
    let text = character.to_string();
    // A form's decoder takes one for the other.
    let itself = if matches!(character, ' ' | '+') { "[ +]|%20".to_owned() } else { regex::escape(&text) };
    let in_url = String::from_iter(text.bytes().map(|byte| format!("%(?:25)*{byte:02x}")));
    let in_json = String::from_iter(text.encode_utf16().map(|unit| format!(r"\\+u{unit:04x}")));
    let in_bytes = String::from_iter(text.bytes().map(|byte| format!(r"\\+x{byte:02x}")));
    format!(r"(?:\\*(?:{itself})|(?i-u:{in_url}|{in_json}|{in_bytes}|&#?[a-z0-9]+;))")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(url: &str, headers: &[(&'static str, &str)]) -> Secrets {
        let headers = headers.iter().map(|&(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Secrets::new(Some(&url.parse().unwrap()), &headers, &[])
    }

    #[test]
    fn a_secret_is_hidden_in_any_spelling() {
        let secrets = secrets("http://me:p%40ss%2Fw%C3%B6rd%26@host/?key=a+b%3Dc1234", &[]);
        for echo in [
            "p@ss/wörd&",
            "p%40ss%2Fw%C3%B6rd%26",
            "p%40ss%2fw%c3%b6rd%26",
            "p%2540ss%252Fw%25C3%25B6rd%2526",
            r"p@ss\/w\u00f6rd\u0026",
            r"p@ss\\/w\\u00F6rd&",
            r"p@ss/w\xc3\xb6rd&",
            "p&#64;ss&#x2F;w&ouml;rd&",
            "bWU6cEBzcy93w7ZyZCY",
            "a+b%3Dc1234",
            "a b=c1234",
        ] {
            assert_eq!(secrets.hide(&format!("<{echo}>")), "<(hidden)>", "{echo}");
        }
    }

    #[test]
    fn short_values_are_hidden_only_if_they_are_credentials_and_only_as_words() {
        let headers = [("x-api-key", "k9"), ("x-tier", "gold"), (CUSTOM_ATTRIBUTES, "accept_eula=true; jwt=abcdefg")];
        let secrets = secrets("http://me:cat@host/?v=1", &headers);
        assert_eq!(
            secrets.hide("cat scatter k9 gold v=1 true abcdefg me%3Acat%40"),
            "(hidden) scatter (hidden) gold v=1 true (hidden) (hidden)%40"
        );
    }

    #[test]
    fn a_long_token_is_found() {
        let token = "Ab3/+x".repeat(700);
        assert_eq!(Secrets::default().with(&token).hide(&format!("bad {token}.")), "bad (hidden).");
    }
}
