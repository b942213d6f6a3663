//! Text that has come, and whose meaning is not certain yet.

#[derive(Default)]
pub(super) struct Pending {
    pub text: String,
}

impl Pending {
    /// Adds `text`, and says whether that can decide anything. More of the white space that is held back cannot, so a
    /// long run of it is read only once.
    pub fn push(&mut self, text: &str, is_last: bool) -> bool {
        let is_more_space = self.text.ends_with(char::is_whitespace) && text.trim().is_empty();
        self.text += text;
        is_last || !is_more_space
    }

    /// Without the white space that it begins with.
    pub fn words(&self) -> &str {
        self.text.trim_start()
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    /// Drops white space and `marker`, if the text starts with them.
    pub fn skip(&mut self, marker: &str) -> bool {
        let Some(rest) = self.words().strip_prefix(marker) else { return false };
        self.text.drain(..self.text.len() - rest.len());
        true
    }

    pub fn skip_space(&mut self) {
        self.skip("");
    }

    /// Passes on the text before the first of `markers`, without the white space that leads up to it. Returns the marker
    /// once it has come.
    pub fn pass_until<'a>(&mut self, markers: &[&'a str], is_last: bool, out: &mut String) -> Option<&'a str> {
        let found = markers.iter().filter_map(|&marker| Some((self.text.find(marker)?, marker))).min();
        let begun =
            markers.iter().filter_map(|marker| (1..marker.len()).rfind(|&len| self.text.ends_with(&marker[..len])));
        let end = found.map_or_else(|| self.text.len() - begun.max().unwrap_or(0), |(at, _)| at);
        let end = if is_last && found.is_none() { self.text.len() } else { self.text[..end].trim_end().len() };
        out.extend(self.text.drain(..end));
        found.map(|(_, marker)| marker).filter(|marker| self.skip(marker))
    }
}

/// Whether more text could still turn `text` into `marker`.
pub(super) fn may_become(text: &str, marker: &str) -> bool {
    marker.len() > text.len() && marker.starts_with(text)
}
