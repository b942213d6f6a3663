//! Prompt lookup: proposes that the text goes on as it did where its last tokens were seen before.

use super::proposal::{LONG_MATCH, Proposal, Source};

pub(super) fn propose(tokens: &[u32], most: usize, proposal: &mut Proposal) {
    let Some((next, matched)) = longest_match(tokens) else { return };
    // A match that runs into the end is a repetition, and goes round again.
    for (&token, matched) in tokens[next..].iter().cycle().take(most).zip(matched..) {
        proposal.push(token, Source::Lookup { matched });
    }
}

/// The position after the latest of the longest earlier runs that end as `tokens` does, and that run's length.
fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let (last, mut earlier) = tokens.split_last()?;
    let mut best = None;
    while let Some(at) = earlier.iter().rposition(|token| token == last) {
        let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev());
        let matched = pairs.take(LONG_MATCH).take_while(|(a, b)| a == b).count();
        if best.is_none_or(|(_, longest)| matched > longest) {
            best = Some((at + 1, matched));
        }
        earlier = if matched == LONG_MATCH { &[] } else { &earlier[..at] };
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(longest_match(&[1, 2, 3]), None);
        assert_eq!(longest_match(&[1, 2, 3, 9, 2, 4, 1, 2]), Some((2, 2)));
        assert_eq!(longest_match(&[2, 3, 2, 4, 2]), Some((3, 1)));
        assert_eq!(longest_match(&[7; 100]), Some((99, LONG_MATCH)));
    }
}
