//! A sequence's draft tokens for one step, and how often each kind of them has been accepted for it.

pub(crate) const MAX_DRAFT_TOKENS: usize = 15;
/// A prior counts as this many tries.
const PRIOR_TRIES: f32 = 3.0;
/// The counts fade by this with each token, so a kind that was given up is tried again in the end.
const FADING: f32 = 0.99;

/// The shortest match of each kind of lookup, and its prior.
const LOOKUPS: [(usize, f32); 7] = [(1, 0.15), (2, 0.3), (3, 0.45), (4, 0.6), (6, 0.7), (8, 0.82), (LONG_MATCH, 0.92)];
/// Longer matches are no more telling.
pub(super) const LONG_MATCH: usize = 16;
/// The prior of a draft model's token, for each fifth of that model's own confidence.
const CONFIDENCES: [f32; 5] = [0.25, 0.4, 0.55, 0.7, 0.92];
/// The prior of a draft model's token that has not been drafted yet.
const ANY_CONFIDENCE: f32 = 0.65;

#[derive(Clone, Copy)]
pub(super) enum Source {
    Lookup { matched: usize },
    DraftModel { confidence: f32 },
}

impl Source {
    /// The index of its kind among the acceptance rates.
    fn kind(self) -> usize {
        match self {
            Self::Lookup { matched } => LOOKUPS[1..].partition_point(|&(shortest, _)| shortest <= matched),
            Self::DraftModel { confidence } => {
                LOOKUPS.len() + ((confidence * CONFIDENCES.len() as f32) as usize).min(CONFIDENCES.len() - 1)
            }
        }
    }
}

#[derive(Clone, Copy)]
struct AcceptanceRate {
    prior: f32,
    accepted: f32,
    tries: f32,
}

impl AcceptanceRate {
    fn new(prior: f32) -> Self {
        Self { prior, accepted: 0.0, tries: 0.0 }
    }

    fn chance(self) -> f32 {
        (self.accepted + self.prior * PRIOR_TRIES) / (self.tries + PRIOR_TRIES)
    }

    fn count(&mut self, is_accepted: bool) {
        self.accepted += f32::from(is_accepted);
        self.tries += 1.0;
    }

    fn fade(&mut self) {
        self.accepted *= FADING;
        self.tries *= FADING;
    }
}

pub(crate) struct Proposal {
    /// The draft tokens that are to follow the sequence's last.
    tokens: Vec<(u32, Source)>,
    /// How many of them are rows of this step. The one after those is verified for free, which teaches its rate.
    num_rows: usize,
    num_verified: usize,
    by_kind: [AcceptanceRate; LOOKUPS.len() + CONFIDENCES.len()],
    of_draft_model: AcceptanceRate,
}

impl Proposal {
    pub fn new() -> Self {
        let prior =
            |kind: usize| LOOKUPS.get(kind).map_or_else(|| CONFIDENCES[kind - LOOKUPS.len()], |&(_, prior)| prior);
        Self {
            tokens: Vec::with_capacity(MAX_DRAFT_TOKENS),
            num_rows: 0,
            num_verified: 0,
            by_kind: std::array::from_fn(|kind| AcceptanceRate::new(prior(kind))),
            of_draft_model: AcceptanceRate::new(ANY_CONFIDENCE),
        }
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.num_rows = 0;
        self.num_verified = 0;
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = u32> {
        self.tokens[..self.num_rows].iter().map(|&(token, _)| token)
    }

    /// Takes the sequence's next token. Says whether it is the next draft token, and that has a row.
    pub fn verify(&mut self, token: u32) -> bool {
        self.by_kind.iter_mut().for_each(AcceptanceRate::fade);
        self.of_draft_model.fade();
        let Some(&(draft, source)) = self.tokens.get(self.num_verified) else { return false };
        self.by_kind[source.kind()].count(draft == token);
        if let Source::DraftModel { .. } = source {
            self.of_draft_model.count(draft == token);
        }
        self.num_verified += 1;
        draft == token && self.num_verified <= self.num_rows
    }

    pub(super) fn push(&mut self, token: u32, source: Source) {
        self.tokens.push((token, source));
    }

    /// The chance that the first draft token without a row is accepted, and all before it.
    pub(super) fn next_chance(&self) -> Option<f32> {
        (self.num_rows < self.tokens.len()).then(|| self.chance_of(self.num_rows + 1))
    }

    /// The chance that all draft tokens with a row are accepted, and one more from the draft model.
    pub(super) fn draft_model_chance(&self) -> f32 {
        self.chance_of(self.num_rows) * self.of_draft_model.chance()
    }

    fn chance_of(&self, count: usize) -> f32 {
        self.tokens[..count].iter().map(|(_, source)| self.by_kind[source.kind()].chance()).product()
    }

    pub(super) fn take_row(&mut self) {
        self.num_rows += 1;
    }
}
