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
        // When the match is kept, nothing needs holding back, and the window has been sent already.
        let sent = if self.keep_match { self.window.len() } else { 0 };
        self.window += text;
        let matches = self.stops.iter().filter_map(|stop| Some((self.window.find(stop.as_str())?, stop)));
        if let Some((start, stop)) = matches.min_by_key(|(start, stop)| start + stop.len()) {
            let end = if self.keep_match { start + stop.len() } else { start };
            return (self.window[sent..end].to_owned(), Some(stop.clone()));
        }
        let begins_a_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.window[start..]));
        let undecided =
            self.window.char_indices().map(|(start, _)| start).find(begins_a_stop).unwrap_or(self.window.len());
        let end = if self.keep_match || is_last { self.window.len() } else { undecided };
        let ready = self.window[sent..end].to_owned();
        self.window.drain(..if is_last { end } else { undecided });
        (ready, None)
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
            let mut prefixes = (0..=whole.len()).filter_map(|end| whole.get(..end));
            let expected = prefixes.find_map(|prefix| {
                let stop = stops.iter().find(|stop| prefix.ends_with(*stop))?;
                Some((&prefix[..prefix.len() - if keep { 0 } else { stop.len() }], Some(stop.clone())))
            });

            let (mut filter, mut text) = (StopFilter::new(stops.clone(), keep), String::new());
            let stop = tokens.iter().enumerate().find_map(|(index, token)| {
                let (ready, stop) = filter.push(token, index == 5);
                text += &ready;
                stop
            });
            assert!(stop.is_some() || filter.push("", true).0.is_empty());
            assert_eq!((text.as_str(), stop), expected.unwrap_or((&whole, None)), "{tokens:?} {stops:?}");
        }
    }
}
