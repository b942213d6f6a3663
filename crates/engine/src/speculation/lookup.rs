//! Prompt lookup: proposes that the text goes on as it did where its last tokens were seen before.
//!
//! Earlier places are found through hash chains, as in zlib, so a step's cost does not grow with the history.

use super::proposal::{LONG_MATCH, Proposal, Source};

/// The history is indexed by n-grams of these lengths. The longest that has been seen before gives the candidates.
const NGRAMS: [usize; 3] = [4, 2, 1];
/// Only so many of an n-gram's latest places are compared.
const MAX_CANDIDATES: usize = 64;
const MIN_BUCKETS: usize = 1024;

/// One sequence's index. The sequence's tokens may only grow between calls.
pub(crate) struct Lookup {
    chains: [Chains; NGRAMS.len()],
}

/// Links each n-gram to the one before it that has the same hash. An n-gram goes by the position after it, and 0 is none.
struct Chains {
    ngram: usize,
    /// `[bucket]`: the latest n-gram with that hash.
    latest: Vec<u32>,
    /// `[end]`: the n-gram before this one in its bucket.
    earlier: Vec<u32>,
}

impl Chains {
    fn bucket(&self, ngram: &[u32]) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = ngram.iter().fold(0, |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(GOLDEN_RATIO));
        (hash >> (u64::BITS - self.latest.len().ilog2())) as usize
    }

    /// Indexes the tokens that are new. When they outnumber the buckets, it starts again with more.
    fn catch_up(&mut self, tokens: &[u32]) {
        if tokens.len() >= self.latest.len() {
            let buckets = (tokens.len() + MIN_BUCKETS).next_power_of_two();
            self.latest = vec![0; buckets];
            self.earlier = Vec::with_capacity(buckets);
            self.earlier.resize(self.ngram, 0);
        }
        for end in self.earlier.len()..=tokens.len() {
            let bucket = self.bucket(&tokens[end - self.ngram..end]);
            self.earlier.push(std::mem::replace(&mut self.latest[bucket], end as u32));
        }
    }

    /// The n-grams before the one at `end` that may equal it, the latest first.
    fn candidates(&self, end: usize) -> impl Iterator<Item = usize> {
        let before = |&end: &usize| Some(self.earlier[end] as usize).filter(|&earlier| earlier > 0);
        std::iter::successors(before(&end), before).take(MAX_CANDIDATES)
    }
}

impl Lookup {
    pub fn new() -> Self {
        Self { chains: NGRAMS.map(|ngram| Chains { ngram, latest: Vec::new(), earlier: Vec::new() }) }
    }

    pub fn propose(&mut self, tokens: &[u32], most: usize, proposal: &mut Proposal) {
        let Some((next, matched)) = self.longest_match(tokens) else { return };
        // A match that runs into the end is a repetition, and goes round again.
        for (&token, matched) in tokens[next..].iter().cycle().take(most).zip(matched..) {
            proposal.push(token, Source::Lookup { matched });
        }
    }

    /// The position after the latest of the longest earlier runs that end as `tokens` does, and that run's length.
    fn longest_match(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        self.chains.iter_mut().find_map(|chains| {
            chains.catch_up(tokens);
            let mut best = None;
            for end in chains.candidates(tokens.len()) {
                let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
                let matched = pairs.take(LONG_MATCH).take_while(|(a, b)| a == b).count();
                if matched >= best.map_or(chains.ngram, |(_, longest)| longest + 1) {
                    best = Some((end, matched));
                }
            }
            best
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
        Lookup::new().longest_match(tokens)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(longest_match(&[1, 2, 3]), None);
        assert_eq!(longest_match(&[1, 2, 3, 9, 2, 4, 1, 2]), Some((2, 2)));
        assert_eq!(longest_match(&[2, 3, 2, 4, 2]), Some((3, 1)));
        assert_eq!(longest_match(&[7; 100]), Some((99, LONG_MATCH)));
    }

    #[test]
    fn a_growing_history_gives_what_a_search_of_all_of_it_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut lookup, mut tokens) = (Lookup::new(), Vec::new());
        while tokens.len() < 5000 {
            // The text quotes itself, between new tokens.
            match random.usize(..=tokens.len()) {
                start if random.bool() => {
                    tokens.extend_from_within(start..tokens.len().min(start + random.usize(..20)))
                }
                _ => tokens.push(random.u32(..500)),
            }
            let matched_at = |end: usize| {
                (1..=end.min(LONG_MATCH)).take_while(|back| tokens[end - back] == tokens[tokens.len() - back]).count()
            };
            let matches = (1..tokens.len()).map(|end| (end, matched_at(end))).filter(|&(_, matched)| matched > 0);
            let expected = matches.max_by_key(|&(_, matched)| matched);
            let found = lookup.longest_match(&tokens);
            // Only an n-gram that has been seen more often than there are candidates may give a shorter match.
            let ngram = expected.and_then(|(_, matched)| NGRAMS.into_iter().find(|&ngram| ngram <= matched));
            let times_seen = ngram.map_or(0, |ngram| (1..tokens.len()).filter(|&end| matched_at(end) >= ngram).count());
            if times_seen <= MAX_CANDIDATES / 2 {
                assert_eq!(found, expected, "after {} tokens", tokens.len());
            }
            assert!(found.is_none_or(|(end, matched)| matched_at(end) == matched));
        }
    }
}
