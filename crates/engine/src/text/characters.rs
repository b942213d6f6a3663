use tailrace_core::settled_len;

/// Turns tokens' bytes into whole characters. Joined, its results are what
/// [`String::from_utf8_lossy`] makes of the joined bytes.
pub(crate) struct Characters {
    /// The start of a character.
    unfinished: Vec<u8>,
    drop_space: bool,
}

impl Characters {
    pub fn new(drop_first_space: bool) -> Self {
        Self { unfinished: Vec::new(), drop_space: drop_first_space }
    }

    pub fn push(&mut self, mut bytes: &[u8]) -> String {
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);
        let settled = settled_len(&self.unfinished);
        String::from_utf8_lossy(self.unfinished.drain(..settled).as_slice()).into_owned()
    }

    /// What stands for a character that was never finished.
    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.unfinished).is_empty() { "" } else { "\u{fffd}" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_of_any_bytes_gives_the_same_text() {
        let mut rng = fastrand::Rng::with_seed(1);
        let alphabet = "aé水🙂".as_bytes();
        for _ in 0..2000 {
            let bytes: Vec<u8> = (0..rng.usize(..12)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let mut characters = Characters::new(false);
            let text: String = bytes.chunks(rng.usize(1..4)).map(|token| characters.push(token)).collect();
            assert_eq!(text + characters.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
