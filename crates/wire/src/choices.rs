//! Several answers to one prompt: `n` and `best_of`.

use tailrace_core::{Answer, Error, Request};

use crate::fields::Fields;

pub(crate) const MAX_ANSWERS: usize = 128;
/// Each answer gets a copy of its request.
const MAX_COPIED_BYTES: usize = 64 << 20;

/// For each prompt.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    pub tried: usize,
    pub kept: usize,
}

impl Choices {
    pub fn new(kept: usize, best_of: Option<usize>, stream: bool) -> Result<Self, Error> {
        match best_of.unwrap_or(kept) {
            tried if tried < kept => {
                Err(Error::invalid(format!("`best_of` must be at least `n`, which is {kept}; got {tried}")))
            }
            tried if tried > kept && stream => {
                Err(Error::invalid("`best_of` cannot be streamed; leave out one or the other"))
            }
            tried => Ok(Self { tried, kept }),
        }
    }

    /// A request for each answer, from one for each prompt.
    pub fn spread(self, body: Fields<'_>, requests: Vec<Request>) -> Result<Vec<Request>, Error> {
        let count = requests.len().saturating_mul(self.tried);
        let body_bytes = || body.entries().map(|(_, value)| value.to_string().len()).sum::<usize>();
        if self.tried == 1 {
            return Ok(requests);
        } else if count > MAX_ANSWERS {
            return Err(Error::invalid(format!(
                "a request may have at most {MAX_ANSWERS} answers; lower `n` or `best_of`"
            )));
        } else if body_bytes() * self.tried > MAX_COPIED_BYTES {
            return Err(Error::invalid(format!(
                "the body times `n` or `best_of` may be at most {} MiB",
                MAX_COPIED_BYTES >> 20
            )));
        } else if requests.iter().any(|request| request.sampling.is_greedy()) {
            return Err(Error::invalid(
                "greedy answers would all be the same; with `n` or `best_of`, sample at a temperature above 0",
            ));
        }
        let copy = |(index, mut request): (usize, Request)| {
            request.sampling.choice = (index % self.tried) as u32;
            request.logprobs = request.logprobs.or((self.tried > self.kept).then_some(0));
            request
        };
        Ok(requests
            .into_iter()
            .flat_map(|request| std::iter::repeat_n(request, self.tried))
            .enumerate()
            .map(copy)
            .collect())
    }

    /// Puts those to keep first among each prompt's answers: the ones with the best mean log-probability.
    pub fn rank(self, answers: &mut [Answer]) {
        let mean = |answer: &Answer| {
            answer.pieces.iter().filter_map(|piece| piece.token.logprob).sum::<f32>()
                / answer.pieces.len().max(1) as f32
        };
        if self.tried > self.kept {
            answers.chunks_mut(self.tried).for_each(|answers| answers.sort_by(|a, b| mean(b).total_cmp(&mean(a))));
        }
    }
}
