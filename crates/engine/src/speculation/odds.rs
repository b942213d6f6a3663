//! A sequence's guesses, and how often each kind of guess has been right for it.

pub(crate) const MAX_GUESSES: usize = 15;
/// A prior counts as this many tries.
const PRIOR_TRIES: f32 = 3.0;
/// With each token. A kind that was given up is tried again once its failures have faded.
const FADING: f32 = 0.99;

/// The shortest match of each kind of lookup, and its prior.
const LOOKUPS: [(usize, f32); 7] = [(1, 0.15), (2, 0.3), (3, 0.45), (4, 0.6), (6, 0.7), (8, 0.82), (LONG_MATCH, 0.92)];
/// Longer matches are no more telling.
pub(super) const LONG_MATCH: usize = 16;
/// The prior of a draft's guess, for each fifth of its own confidence.
const DRAFTS: [f32; 5] = [0.25, 0.4, 0.55, 0.7, 0.92];
const ANY_DRAFT: f32 = 0.65;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Lookup { matched: usize },
    Draft { confidence: f32 },
}

impl Kind {
    fn index(self) -> usize {
        match self {
            Self::Lookup { matched } => LOOKUPS[1..].partition_point(|&(shortest, _)| shortest <= matched),
            Self::Draft { confidence } => {
                LOOKUPS.len() + ((confidence * DRAFTS.len() as f32) as usize).min(DRAFTS.len() - 1)
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Odds {
    prior: f32,
    hits: f32,
    tries: f32,
}

impl Odds {
    fn new(prior: f32) -> Self {
        Self { prior, hits: 0.0, tries: 0.0 }
    }

    fn chance(self) -> f32 {
        (self.hits + self.prior * PRIOR_TRIES) / (self.tries + PRIOR_TRIES)
    }

    fn count(&mut self, is_hit: bool) {
        self.hits += f32::from(is_hit);
        self.tries += 1.0;
    }
}

pub(crate) struct Guesses {
    /// For the tokens after the sequence's last.
    guesses: Vec<(u32, Kind)>,
    /// How many of them are rows of this step. The next one is judged for free.
    num_rows: usize,
    num_judged: usize,
    by_kind: [Odds; LOOKUPS.len() + DRAFTS.len()],
    any_draft: Odds,
}

impl Guesses {
    pub fn new() -> Self {
        let prior = |kind: usize| LOOKUPS.get(kind).map_or_else(|| DRAFTS[kind - LOOKUPS.len()], |&(_, prior)| prior);
        Self {
            guesses: Vec::with_capacity(MAX_GUESSES),
            num_rows: 0,
            num_judged: 0,
            by_kind: std::array::from_fn(|kind| Odds::new(prior(kind))),
            any_draft: Odds::new(ANY_DRAFT),
        }
    }

    pub fn clear(&mut self) {
        self.guesses.clear();
        (self.num_rows, self.num_judged) = (0, 0);
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = u32> {
        self.guesses[..self.num_rows].iter().map(|&(token, _)| token)
    }

    /// Takes the sequence's next token. Says whether it was guessed, and has a row.
    pub fn judge(&mut self, token: u32) -> bool {
        for odds in self.by_kind.iter_mut().chain([&mut self.any_draft]) {
            (odds.hits, odds.tries) = (odds.hits * FADING, odds.tries * FADING);
        }
        let Some(&(guess, kind)) = self.guesses.get(self.num_judged) else { return false };
        self.by_kind[kind.index()].count(guess == token);
        if let Kind::Draft { .. } = kind {
            self.any_draft.count(guess == token);
        }
        self.num_judged += 1;
        guess == token && self.num_judged <= self.num_rows
    }

    pub(super) fn push(&mut self, token: u32, kind: Kind) {
        self.guesses.push((token, kind));
    }

    /// That the first guess without a row is right, and all before it.
    pub(super) fn next_chance(&self) -> Option<f32> {
        (self.num_rows < self.guesses.len()).then(|| self.chance_of(self.num_rows + 1))
    }

    /// That all guesses with a row are right, and one more from the draft.
    pub(super) fn draft_chance(&self) -> f32 {
        self.chance_of(self.num_rows) * self.any_draft.chance()
    }

    fn chance_of(&self, count: usize) -> f32 {
        self.guesses[..count].iter().map(|(_, kind)| self.by_kind[kind.index()].chance()).product()
    }

    pub(super) fn take_row(&mut self) {
        self.num_rows += 1;
    }
}
