//! Reads the JSON object of one call, and gives up its arguments while they are still being written.

use std::ops::Range;

#[derive(Default)]
pub(super) struct CallReader {
    text: String,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The object's opening was made up, and no closing will come.
    is_bare: bool,
    /// Where the present key or value of the object starts.
    start: usize,
    key: Option<String>,
    name: Option<String>,
    /// What has been read of them, and not yet taken.
    arguments: Option<Range<usize>>,
    has_taken: bool,
    pub is_announced: bool,
}

impl CallReader {
    /// This is for a call whose name stood before its arguments.
    pub fn of_arguments(name: &str) -> Self {
        let mut reader = Self::default();
        reader.read(&mut format!("{{\"name\": {}, \"arguments\":", serde_json::Value::from(name)));
        Self { is_bare: true, ..reader }
    }

    /// Takes what belongs to the object from the start of `pending`. Says whether the object has ended.
    pub fn read(&mut self, pending: &mut String) -> bool {
        let end = pending.char_indices().find_map(|(at, character)| {
            // A marker is no JSON: the model has left out a brace.
            if character == '<' && !self.in_string {
                Some(at)
            } else {
                self.take(character).then(|| at + character.len_utf8())
            }
        });
        pending.drain(..end.unwrap_or(pending.len()));
        end.is_some()
    }

    fn take(&mut self, character: char) -> bool {
        let at = self.text.len();
        self.text.push(character);
        let token = |text: &str| serde_json::from_str::<String>(&text[self.start..at]).ok();
        match (character, self.depth) {
            _ if self.is_escaped => self.is_escaped = false,
            ('"', _) => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = character == '\\',
            (':', 1) => (self.key, self.start) = (token(&self.text), at + 1),
            (',' | '}' | ']', 1) => {
                if self.key.take().is_some_and(|key| key == "name") && self.name.is_none() {
                    self.name = token(&self.text);
                }
                self.start = at + 1;
                return character != ',';
            }
            ('{', 0) => (self.depth, self.start) = (1, at + 1),
            ('{' | '[', _) => self.depth += 1,
            ('}' | ']', 2..) => self.depth -= 1,
            _ => {}
        }
        let is_argument = matches!(self.key.as_deref(), Some("arguments" | "parameters")) && at >= self.start;
        if is_argument && (self.in_string || !character.is_whitespace()) {
            let arguments = self.arguments.get_or_insert(at..at);
            arguments.end = self.text.len();
            return self.is_bare && self.depth == 1;
        }
        false
    }

    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn take_arguments(&mut self, is_over: bool) -> String {
        let Some(range) = &mut self.arguments else { return if is_over { "{}" } else { "" }.to_owned() };
        let fresh = &self.text[range.clone()];
        // Some models write their JSON inside a string.
        if !self.has_taken && fresh.starts_with('"') {
            return if is_over {
                serde_json::from_str(fresh).unwrap_or_else(|_| fresh.to_owned())
            } else {
                String::new()
            };
        }
        (range.start, self.has_taken) = (range.end, true);
        fresh.to_owned()
    }
}
