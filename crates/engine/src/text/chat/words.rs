//! Compares two stretches of markup word by word, whatever white space they have.

use crate::syntax::Vocabulary;

/// How many bytes of the first text's words, and of the white space between them, the second text has too.
fn shared_len<'a>(words: impl Iterator<Item = &'a str>, others: impl Iterator<Item = &'a str>) -> usize {
    let mut others = others.filter(|word| !word.trim().is_empty());
    let (mut passed, mut shared) = (0, 0);
    for word in words {
        passed += word.len();
        if !word.trim().is_empty() {
            if others.next() != Some(word) {
                break;
            }
            shared = passed;
        }
    }
    shared
}

/// Splits `text` after the words with which `other` begins too.
pub(super) fn split_common_prefix<'a>(text: &'a str, other: &str, vocabulary: &Vocabulary) -> (&'a str, &'a str) {
    text.split_at(shared_len(vocabulary.words(text).into_iter(), vocabulary.words(other).into_iter()))
}

/// Splits `text` before the words with which `other` ends too.
pub(super) fn split_common_suffix<'a>(text: &'a str, other: &str, vocabulary: &Vocabulary) -> (&'a str, &'a str) {
    let [words, others] = [text, other].map(|text| vocabulary.words(text).into_iter().rev());
    text.split_at(text.len() - shared_len(words, others))
}
