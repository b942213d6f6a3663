/// Finds stop strings in a stream of text, and holds back whatever may yet become one.
pub struct StopFilter {
    stops: Vec<String>,
    keep_match: bool,
    /// The longest end of the text so far that begins a stop string.
    window: String,
}

impl StopFilter {
    pub fn new(stops: Vec<String>, keep_match: bool) -> Self {
        Self { stops, keep_match, window: String::new() }
    }

    /// Returns the text that can now be sent, and the stop string if one matched. The match that
    /// ends first wins, then the one listed first.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Option<String>) {
        let earlier = self.window.len();
        let sent = self.num_sent();
        self.window += text;
        let find = |stop: &String| {
            // A match that ended in the earlier text was passed over.
            let from = self.window.ceil_char_boundary((earlier + 1).saturating_sub(stop.len()));
            Some(from + self.window[from..].find(stop.as_str())?)
        };
        let matches = self.stops.iter().filter_map(|stop| Some((find(stop)?, stop)));
        match matches.min_by_key(|(start, stop)| start + stop.len()) {
            Some((start, stop)) => {
                let end = if self.keep_match { start + stop.len() } else { start };
                (self.window[sent..end].to_owned(), Some(stop.clone()))
            }
            None => (self.release(sent, is_last), None),
        }
    }

    /// Takes text in which no match may end, though one may begin. Returns the text that can now be sent.
    pub fn pass_over(&mut self, text: &str, is_last: bool) -> String {
        let sent = self.num_sent();
        self.window += text;
        self.release(sent, is_last)
    }

    /// When the match is kept, nothing needs holding back, and the window has been sent already.
    fn num_sent(&self) -> usize {
        if self.keep_match { self.window.len() } else { 0 }
    }

    fn release(&mut self, sent: usize, is_last: bool) -> String {
        let begins_a_stop = |&start: &usize| {
            let rest = &self.window[start..];
            self.stops.iter().any(|stop| stop.len() > rest.len() && stop.starts_with(rest))
        };
        let undecided =
            self.window.char_indices().map(|(start, _)| start).find(begins_a_stop).unwrap_or(self.window.len());
        let end = if self.keep_match || is_last { self.window.len() } else { undecided };
        let ready = self.window[sent..end].to_owned();
        self.window.drain(..if is_last { end } else { undecided });
        ready
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_stops_where_a_search_of_the_whole_text_does() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut word = |lengths| (0..rng.usize(lengths)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]).collect::<String>();
        for round in 0..3000 {
            let (stops, keep) = (vec![word(2..6), word(2..6)], round % 2 == 0);
            let tokens: Vec<String> = (0..6).map(|_| word(0..4)).collect();
            let whole = tokens.concat();
            let num_passed = round / 2 % 4;
            let earliest_end = tokens[..num_passed].concat().len() + 1;
            let mut prefixes = (earliest_end..=whole.len()).filter_map(|end| whole.get(..end));
            let expected = prefixes.find_map(|prefix| {
                let stop = stops.iter().find(|stop| prefix.ends_with(*stop))?;
                Some((&prefix[..prefix.len() - if keep { 0 } else { stop.len() }], Some(stop.clone())))
            });

            let (mut filter, mut text) = (StopFilter::new(stops.clone(), keep), String::new());
            let stop = tokens.iter().enumerate().find_map(|(index, token)| {
                let (ready, stop) = match index < num_passed {
                    true => (filter.pass_over(token, false), None),
                    false => filter.push(token, index == 5),
                };
                text += &ready;
                stop
            });
            assert!(stop.is_some() || filter.push("", true).0.is_empty());
            assert_eq!((text.as_str(), stop), expected.unwrap_or((&whole, None)), "{tokens:?} {stops:?}");
        }
    }
}
