//! A server's API keys, which may be replaced while it runs.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

/// An AWS signature names no key, so each of them is tried.
const MAX_KEYS: usize = 1024;
const MAX_NAME_BYTES: usize = 64;
/// What is shorter is more likely the end of a key that was cut at its `=` than a key.
const MIN_NAMED_KEY_BYTES: usize = 8;
const SEPARATORS: [char; 6] = ['=', ':', ',', ';', ' ', '\t'];
/// A spreadsheet's first row must not become a key. Its headings are words like these, as in `user,api_token`.
const NAME_HEADINGS: [&str; 7] = ["user", "owner", "id", "client", "team", "tenant", "email"];
const KEY_HEADINGS: [&str; 5] = ["key", "apikey", "secret", "token", "password"];

#[derive(Clone)]
pub struct ApiKeys(Arc<RwLock<Arc<[Key]>>>);

#[derive(Clone)]
pub(crate) struct Key {
    /// A server's lone key has none.
    pub name: Option<String>,
    pub secret: String,
    digest: Digest,
}

impl fmt::Debug for ApiKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKeys(..)")
    }
}

impl ApiKeys {
    fn of(keys: Vec<Key>) -> Self {
        Self(Arc::new(RwLock::new(keys.into())))
    }

    /// Space around it, such as a file's last line end, is no part of it.
    pub fn one(secret: &str) -> Result<Self, String> {
        match secret.trim() {
            "" => Err("the API key is empty".to_owned()),
            secret if !is_word(secret) => {
                Err("the API key must be one word of ASCII; for several named keys, use --api-keys".to_owned())
            }
            secret => Ok(Self::of(vec![Key::new(None, secret)])),
        }
    }

    /// Each line has a name and a key. No error quotes the text, since any part of it may be a key.
    pub fn named(text: &str) -> Result<Self, String> {
        let mut keys = Vec::<Key>::new();
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            let in_line = |problem: &str| format!("line {number} {problem}");
            let Some(key) = Key::in_line(line, keys.is_empty()).map_err(|problem| in_line(&problem))? else { continue };
            if keys.iter().any(|other| other.secret == key.secret) {
                return Err(in_line("repeats an earlier key; give each name its own"));
            } else if keys.len() == MAX_KEYS {
                return Err(in_line(&format!("is past the limit of {MAX_KEYS} keys")));
            }
            keys.push(key);
        }
        Ok(Self::of(keys))
    }

    /// Requests that have been let in go on.
    pub fn replace_with(&self, other: &Self) {
        let keys = other.all();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = keys;
    }

    pub fn count(&self) -> usize {
        self.all().len()
    }

    pub(crate) fn all(&self) -> Arc<[Key]> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// In a time that depends on neither the contents nor the length of any secret.
    pub(crate) fn find(&self, given: &str) -> Option<Key> {
        let given = digest(&SHA256, given.trim().as_bytes());
        self.all().iter().find(|key| key.digest.as_ref().ct_eq(given.as_ref()).into()).cloned()
    }
}

impl Key {
    fn new(name: Option<&str>, secret: &str) -> Self {
        Self { name: name.map(str::to_owned), secret: secret.to_owned(), digest: digest(&SHA256, secret.as_bytes()) }
    }

    /// `None` for a blank line, a comment or a heading.
    fn in_line(line: &str, may_be_heading: bool) -> Result<Option<Self>, String> {
        let line = line.split(" #").next().unwrap_or_default().trim_start_matches('\u{feff}').trim();
        // A spreadsheet ends each row with a separator for each empty cell.
        let line = line.trim_end_matches([',', ';']);
        if line.starts_with('#') || line.trim_matches(SEPARATORS).is_empty() {
            return Ok(None);
        }
        let (name, rest) = line.split_once(SEPARATORS).ok_or("needs a name and a key, as in: alice=KEY")?;
        let [name, secret] = [name, rest.trim_start_matches(SEPARATORS)].map(unquoted);
        let is_name = |c: char| c.is_alphanumeric() || "-_.@".contains(c);
        if may_be_heading && is_heading(name, secret) {
            Ok(None)
        } else if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name) {
            Err(format!("needs a name of up to {MAX_NAME_BYTES} letters, digits and `-_.@` before its key"))
        } else if secret.len() < MIN_NAMED_KEY_BYTES || !is_word(secret) || secret.contains([',', ';', '"']) {
            Err(format!(
                "needs a key after its name: one word of at least {MIN_NAMED_KEY_BYTES} ASCII characters, without `,;\"`"
            ))
        } else {
            Ok(Some(Self::new(Some(name), secret)))
        }
    }

    /// Whose its files and batches are. A named key keeps them when its secret is changed.
    pub fn owner(&self) -> String {
        match &self.name {
            Some(name) => format!("name:{name}"),
            None => format!("sha256:{}", hex(self.digest)),
        }
    }
}

fn is_heading(name: &str, secret: &str) -> bool {
    let [name, secret] = [name, secret].map(|text| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), ""));
    KEY_HEADINGS.contains(&secret.as_str())
        || (NAME_HEADINGS.contains(&name.as_str()) || name.ends_with("name"))
            && KEY_HEADINGS.iter().any(|word| secret.ends_with(word))
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_word(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic())
}

fn unquoted(text: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_keys_is_read_as_people_write_it() {
        for text in [
            "alice=sk-alice/1==\nbob=sk-bob:22",
            "\u{feff}# team\r\n\r\nalice = sk-alice/1==  # laptop\r\n  bob: 'sk-bob:22'\r\n",
            "Name,API Key\ralice,sk-alice/1==\r,\r\"bob\";\"sk-bob:22\"",
            "alice\tsk-alice/1==\nbob   sk-bob:22\n",
        ] {
            let keys = ApiKeys::named(text).unwrap();
            let names =
                ["sk-alice/1==", "sk-bob:22", "sk-bob"].map(|secret| keys.find(secret).and_then(|key| key.name));
            assert_eq!(names.each_ref().map(Option::as_deref), [Some("alice"), Some("bob"), None], "{text:?}");
            assert_eq!(keys.count(), 2);
        }
    }

    #[test]
    fn a_line_that_is_unclear_is_refused_by_its_number_and_never_quoted() {
        for line in ["hiddenhidden", "hiddenhidden==", "b=hidden hidden", "b=hiddenhidden,more", "b=sk-alice-hidden"] {
            let error = ApiKeys::named(&format!("a=sk-alice-hidden\r\n\r\n{line}")).unwrap_err();
            assert!(error.starts_with("line 3 ") && !error.contains("hidden"), "{error}");
        }
    }
}
