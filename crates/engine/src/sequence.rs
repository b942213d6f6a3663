//! One answer in the making: its tokens, what it wants of each step, and the channel to its client.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_backend::{AdapterWeights, Batch, Draw, Output, Want};
use tailrace_core::{Error, ErrorKind, Request};
use tokio::sync::mpsc;

use crate::adapters::Lease;
use crate::admission::AdmissionPermit;
use crate::cache::PrefixChain;
use crate::images::{PromptImages, TileOf};
use crate::sampling::{Sampler, SamplerScratch};
use crate::speculation::{Lookup, MAX_DRAFT_TOKENS, Proposal};
use crate::update::{Ending, Score, Update, Updates};

/// The updates that may lie unread. With fewer than `UPDATE_RESERVE` places left, the sequence pauses.
const UPDATE_BUFFER: usize = 256;
/// This is more than one step can send.
const UPDATE_RESERVE: usize = 2 * (MAX_DRAFT_TOKENS + 1);

/// What a sequence wants of the model's head.
pub(crate) enum Goal {
    /// Tokens, until the sequence has `max_len` with its prompt.
    Generate { sampler: Box<Sampler>, max_len: usize },
    /// One row that is pooled from some of its positions: the logits of labels, or an embedding.
    Pool {
        positions: Range<usize>,
        /// There is a type for each token, or none if all have the first.
        token_types: Vec<u32>,
        /// All its tokens must share a step.
        is_indivisible: bool,
    },
}

pub(crate) struct Sequence {
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    pub prefixes: PrefixChain,
    pub adapter: Option<Lease>,
    pub images: Option<Arc<PromptImages>>,
    /// The draft tokens of the step that is under way.
    pub proposal: Proposal,
    lookup: Lookup,
    /// When it was first admitted to the batch.
    pub scheduled_at: Option<Instant>,
    /// The tokens whose state is in the caches.
    num_computed: usize,
    /// The rows of known tokens in the step that is under way. A draft token joins them once it is accepted.
    num_scheduled: usize,
    /// This is `None` once the prompt has been computed.
    prefill: Option<Prefill>,
    goal: Goal,
    logprobs: Option<usize>,
    updates: mpsc::Sender<Update>,
    stalled_since: Option<Instant>,
    /// The grammar's next mask is slow, and is not ready.
    awaits_mask: bool,
    is_finished: bool,
    _permit: AdmissionPermit,
}

struct Prefill {
    cached_tokens: usize,
    /// This is `None` unless the prompt is to be scored.
    scores: Option<Vec<Score>>,
}

impl Sequence {
    pub fn new(
        prompt: &[u32],
        prefixes: PrefixChain,
        goal: Goal,
        request: &Request,
        permit: AdmissionPermit,
    ) -> (Self, Updates) {
        let (updates, receiver) = mpsc::channel(UPDATE_BUFFER);
        let is_scored = request.echo && request.logprobs.is_some();
        let sequence = Self {
            tokens: prompt.to_vec(),
            prompt_len: prompt.len(),
            prefixes,
            adapter: None,
            images: None,
            proposal: Proposal::new(),
            lookup: Lookup::new(),
            scheduled_at: None,
            num_computed: 0,
            num_scheduled: 0,
            prefill: Some(Prefill { cached_tokens: 0, scores: is_scored.then(Vec::new) }),
            goal,
            logprobs: request.logprobs,
            updates,
            stalled_since: None,
            awaits_mask: false,
            is_finished: false,
            _permit: permit,
        };
        (sequence, receiver)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Proposes up to `most` draft tokens from its own history.
    pub fn look_up(&mut self, most: usize) {
        self.lookup.propose(&self.tokens, most, &mut self.proposal);
    }

    /// Gives the batch's last segment, which has its rows, all that they need beside their tokens.
    pub fn describe_rows(&self, batch: &mut Batch) {
        let positions = self.num_computed..self.num_computed + self.num_scheduled;
        batch.set_adapter(self.adapter_weights());
        if let Goal::Pool { token_types, .. } = &self.goal {
            batch.set_token_types(token_types.get(positions.clone()).unwrap_or_default());
        }
        if let Some(images) = &self.images {
            images.supply(positions, batch);
        }
    }

    /// Says how each of its rows that wants a draw gets its token. It must have the batch's last segment.
    pub fn describe_draws(&mut self, batch: &mut Batch, vocab_size: usize) {
        let rows = batch.segments().last().map_or(0..0, |segment| segment.rows.clone());
        let num_known = self.tokens.len();
        for (row, position) in rows.zip(self.num_computed..) {
            // A draft token's row draws as if that token had been accepted.
            if position >= num_known {
                self.tokens.push(batch.tokens()[row]);
            }
            if batch.wants()[row] == Want::Draw {
                let draw = batch.push_draw();
                self.isolated(|sequence| sequence.describe_draw(position, draw, vocab_size));
            }
        }
        if let Goal::Generate { sampler, .. } = &mut self.goal {
            sampler.rewind(&self.tokens, num_known);
        }
        self.tokens.truncate(num_known);
    }

    fn describe_draw(&mut self, position: usize, draw: &mut Draw, vocab_size: usize) {
        draw.num_top = self.logprobs.unwrap_or(0);
        draw.given = self.tokens.get(position + 1).copied();
        if let (None, Goal::Generate { sampler, .. }) = (draw.given, &mut self.goal)
            && let Err(error) = sampler.describe(draw, vocab_size, &self.tokens)
        {
            self.fail(error);
        }
    }

    pub fn adapter_weights(&self) -> Option<&AdapterWeights> {
        self.adapter.as_ref().map(Lease::weights)
    }

    /// The next tile that it needs the vision tower for.
    pub fn unencoded_tile(&self) -> Option<&TileOf> {
        Some(&self.images.as_ref().filter(|_| !self.is_over())?.unencoded(self.num_computed)?.tile)
    }

    pub fn sampler(&self) -> Option<&Sampler> {
        if let Goal::Generate { sampler, .. } = &self.goal { Some(sampler) } else { None }
    }

    pub fn num_generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// The most that its answer can still grow.
    pub fn num_left(&self) -> usize {
        if let Goal::Generate { max_len, .. } = self.goal { max_len - self.tokens.len() } else { 0 }
    }

    pub fn num_computed(&self) -> usize {
        self.num_computed
    }

    pub fn num_scheduled(&self) -> usize {
        self.num_scheduled
    }

    /// The tokens that it could still run in this step.
    pub fn num_pending(&self) -> usize {
        let next = self.num_computed + self.num_scheduled;
        let unencoded = self.images.as_ref().and_then(|images| images.unencoded(next));
        let end = unencoded.map_or(self.tokens.len(), |tile| tile.positions.start.max(next));
        if self.is_paused() { 0 } else { end - next }
    }

    pub fn is_paused(&self) -> bool {
        self.is_stalled() || self.awaits_mask
    }

    /// The tokens that a cache may supply. A cached position has no logits, so those that need them are computed again.
    pub fn num_reusable(&self) -> usize {
        self.num_scored().unwrap_or(self.tokens.len() - 1)
    }

    pub fn is_over(&self) -> bool {
        self.is_finished || self.updates.is_closed()
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_since.is_some()
    }

    /// Whether all that it runs in this step is its answer's newest token.
    pub fn is_decoding(&self) -> bool {
        self.prefill.is_none() && self.num_scheduled == 1 && self.num_computed + 1 == self.tokens.len()
    }

    /// Pauses while the client is behind or a slow mask is being computed, and gives up on a client that stays behind.
    pub fn watch(&mut self, now: Instant, stall_limit: Duration) {
        self.awaits_mask = self.sampler().is_some_and(Sampler::awaits_slow_mask);
        self.stalled_since = (self.updates.capacity() < UPDATE_RESERVE).then(|| self.stalled_since.unwrap_or(now));
        if !self.is_finished && self.stalled_since.is_some_and(|since| now - since >= stall_limit) {
            let message = format!("the answer was dropped because it was not read for {stall_limit:?}");
            self.fail(Error::new(ErrorKind::Failed, message));
        }
    }

    /// Starts, or starts again after a pre-emption, behind the tokens that the prefix cache has supplied.
    pub fn start(&mut self, cached_tokens: usize) {
        self.num_computed = cached_tokens;
        self.num_scheduled = 0;
        if let Some(prefill) = self.prefill.as_mut().filter(|prefill| prefill.scores.is_none()) {
            prefill.cached_tokens = cached_tokens;
        }
    }

    /// Takes up to `most` more rows of this step, and says how many. Rows that must share a step are not parted, so it
    /// may take up to [`Capacity::indivisible_rows`](tailrace_backend::Capacity) more.
    pub fn take_rows(&mut self, most: usize) -> usize {
        let start = self.num_computed + self.num_scheduled;
        let rows = match (self.num_pending().min(most), &self.goal, &self.images) {
            (1.., Goal::Pool { is_indivisible: true, .. }, _) => self.num_pending(),
            (rows @ 1.., _, Some(images)) => images.step_end(start + rows) - start,
            (rows, ..) => rows,
        };
        self.num_scheduled += rows;
        rows
    }

    /// Its rows of this step: the scheduled tokens, and then the draft tokens. See
    /// [`Capacity::draws_tokens`](tailrace_backend::Capacity).
    pub fn rows(&self, draws_tokens: bool) -> impl Iterator<Item = (u32, Want)> {
        let known = &self.tokens[self.num_computed..][..self.num_scheduled];
        let tokens = known.iter().copied().chain(self.proposal.rows());
        tokens.zip(self.num_computed..).map(move |(token, position)| (token, self.want(position, draws_tokens)))
    }

    fn num_scored(&self) -> Option<usize> {
        Some(self.prefill.as_ref()?.scores.as_ref()?.len())
    }

    fn want(&self, position: usize, draws_tokens: bool) -> Want {
        let scored = if draws_tokens { Want::Draw } else { Want::Logits };
        match &self.goal {
            Goal::Pool { positions, .. } if positions.contains(&position) => Want::Logits,
            Goal::Pool { .. } => Want::Nothing,
            _ if position + 1 < self.tokens.len() => {
                if self.num_scored().is_some_and(|count| position >= count) {
                    scored
                } else {
                    Want::Nothing
                }
            }
            Goal::Generate { sampler, .. } if sampler.takes_arg_max(position + 1) && self.logprobs.is_none() => {
                Want::ArgMax
            }
            Goal::Generate { sampler, .. } if draws_tokens && !sampler.needs_logits(self.proposal.rows().len() > 0) => {
                Want::Draw
            }
            Goal::Generate { .. } => Want::Logits,
        }
    }

    /// Takes what the model makes of the token at `position`. The rows after a rejected draft token are passed over.
    pub fn accept(&mut self, position: usize, output: Output<'_>, scratch: &mut SamplerScratch) {
        if self.is_finished || position >= self.num_computed + self.num_scheduled {
            return;
        }
        match (output, &mut self.goal) {
            (Output::NotFinite, _) => {
                self.fail(Error::new(
                    ErrorKind::Failed,
                    "the model's logits are not finite; its weights may be damaged",
                ));
            }
            (Output::ArgMax(id), _) => self.append(id, None),
            (Output::Logits(logits), Goal::Pool { .. }) => {
                self.is_finished = true;
                self.send(Update::Pooled { pooled: logits.into(), scheduled_at: self.scheduled_at });
            }
            (Output::Drawn(_), Goal::Pool { .. }) => unreachable!("a text that is pooled wants no draw"),
            (Output::Logits(logits), _) if position + 1 < self.tokens.len() => {
                self.score_prompt(Score::new(logits, self.tokens[position + 1], self.logprobs.unwrap_or(0), true))
            }
            (Output::Drawn(drawn), _) if position + 1 < self.tokens.len() => {
                self.score_prompt(Score::of_drawn(drawn, true))
            }
            (Output::Logits(logits), Goal::Generate { sampler, .. }) => {
                match sampler.sample(scratch, logits, &self.tokens) {
                    Ok(id) => self.append(id, self.logprobs.map(|num_top| Score::new(logits, id, num_top, false))),
                    Err(error) => self.fail(error),
                }
            }
            (Output::Drawn(drawn), Goal::Generate { sampler, .. }) => match sampler.accept(drawn.token) {
                Ok(()) => self.append(drawn.token, self.logprobs.map(|_| Score::of_drawn(drawn, false))),
                Err(error) => self.fail(error),
            },
        }
    }

    /// Takes the score of the prompt's next token.
    fn score_prompt(&mut self, score: Score) {
        if let Some(Prefill { scores: Some(scores), .. }) = &mut self.prefill {
            scores.push(score);
        }
    }

    fn append(&mut self, id: u32, score: Option<Score>) {
        if let Some(Prefill { cached_tokens, scores }) = self.prefill.take() {
            let scores = scores.unwrap_or_default();
            self.send(Update::Prefilled { cached_tokens, scores, scheduled_at: self.scheduled_at });
        }
        // A request for no tokens only scores its prompt.
        if self.num_left() == 0 {
            self.is_finished = true;
            return;
        }
        self.tokens.push(id);
        self.prefixes.extend_to(&self.tokens);
        let ending = match self.sampler().is_some_and(|sampler| sampler.is_end(id)) {
            true => Some(Ending::EndToken),
            false => (self.num_left() == 0).then_some(Ending::Length),
        };
        self.is_finished = ending.is_some();
        let was_drafted = self.proposal.verify(id);
        self.num_scheduled += usize::from(was_drafted);
        self.send(Update::Token { id, score, ending, was_drafted });
    }

    /// Counts this step's rows as computed, and has the next mask of a grammar computed on another thread.
    pub fn finish_step(&mut self) {
        let has_sampled = self.num_scheduled > 0 && self.prefill.is_none();
        self.num_computed += std::mem::take(&mut self.num_scheduled);
        self.proposal.clear();
        if let Some(sampler) = self.sampler().filter(|_| has_sampled && !self.is_finished) {
            sampler.prefetch_mask();
        }
    }

    /// Runs work on what one request has asked for, such as its grammar. A panic in that fails this request alone.
    pub fn isolated<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(|| work(self))).ok();
        if result.is_none() {
            self.fail(Error::bug());
        }
        result
    }

    pub fn fail(&mut self, error: Error) {
        self.is_finished = true;
        self.send(Update::Failed(error));
    }

    fn send(&self, update: Update) {
        // The reserve guarantees room, and a client that has left is noticed at the next step.
        _ = self.updates.try_send(update);
    }
}
