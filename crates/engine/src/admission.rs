//! What a request must pass before it is queued.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tailrace_backend::{CacheCapacity, Capacity};
use tailrace_core::{Error, ErrorKind, Request};

use crate::tenant::Tenant;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub context: usize,
    pub kv_tokens: usize,
    pub vocab_size: usize,
    /// Some of the model's state cannot be rewound.
    pub is_recurrent: bool,
    pub runs_whole_texts: bool,
}

impl Limits {
    pub fn of(capacity: &Capacity) -> Self {
        Self {
            context: capacity.context,
            kv_tokens: capacity.cached_tokens_limit(),
            vocab_size: capacity.vocab_size,
            runs_whole_texts: capacity.runs_whole_texts,
            is_recurrent: capacity.caches.iter().any(|cache| matches!(cache, CacheCapacity::Recurrent { .. })),
        }
    }

    pub fn max_len(self) -> usize {
        self.context.min(self.kv_tokens)
    }

    /// The length, prompt included, at which the answer must end.
    pub fn check(self, prompt: &[u32], request: &Request) -> Result<usize, Error> {
        let Self { context, kv_tokens, vocab_size, .. } = self;
        let len = prompt.len();
        let least = len + usize::from(request.max_tokens != Some(0));
        let problem = if prompt.is_empty() {
            "the prompt is empty".to_owned()
        } else if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocab_size) {
            format!("the prompt has the token id {id}, and this model's ids are below {vocab_size}")
        } else if let Some(id) = request.sampling.logit_bias.keys().find(|&&id| id as usize >= vocab_size) {
            format!("`logit_bias` has the token id {id}, and this model's ids are below {vocab_size}")
        } else if least > context {
            format!("the prompt has {len} tokens, and the context holds {context} with the answer; shorten the prompt")
        } else if least > kv_tokens {
            format!(
                "the prompt has {len} tokens, and the KV cache holds {kv_tokens} with the answer; shorten it or raise --kv-cache"
            )
        } else if request.required_room > context - len {
            let asked = request.max_tokens.unwrap_or(request.required_room);
            let room = context - len;
            format!(
                "{len} prompt tokens and {asked} new ones are more than the context of {context}; ask for at most {room}"
            )
        } else if let Some(most) = request.max_length.filter(|&most| most < least) {
            format!(
                "the prompt has {len} tokens, and `max_length`, which counts them, is {most}; raise it, or give `max_new_tokens`"
            )
        } else {
            let most = self.max_len().min(request.max_length.unwrap_or(usize::MAX));
            return Ok(len.saturating_add(request.max_tokens.unwrap_or(usize::MAX)).min(most));
        };
        Err(Error::invalid(problem))
    }
}

/// Bounds the requests of one class that are running or waiting.
pub(crate) struct Admission {
    /// Of each tenant that has any.
    admitted: Counts,
    total: usize,
}

type Counts = Arc<Mutex<HashMap<Tenant, usize>>>;

/// One of a tenant's places, until it is dropped.
struct Place {
    admitted: Counts,
    tenant: Tenant,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Admission {
    pub fn new(total: usize) -> Self {
        Self { admitted: Counts::default(), total }
    }

    pub fn num_admitted(&self) -> usize {
        lock(&self.admitted).values().sum()
    }

    /// A tenant that has less than an even share gets in even if others have filled the queue.
    pub fn permit(&self, tenant: Tenant) -> Result<AdmissionPermit, Error> {
        let mut admitted = lock(&self.admitted);
        let own = admitted.get(&tenant).copied().unwrap_or(0);
        let even_share = self.total / (admitted.len() + usize::from(own == 0));
        if own >= even_share.max(1) && admitted.values().sum::<usize>() >= self.total {
            let total = self.total;
            let message =
                format!("the queue is full, with {total} requests running or waiting; retry, or raise --max-queue");
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        admitted.insert(tenant, own + 1);
        let place = Place { admitted: Arc::clone(&self.admitted), tenant };
        Ok(AdmissionPermit(Arc::new(Mutex::new(Some(place)))))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut admitted = lock(&self.admitted);
        if let Some(count @ 2..) = admitted.remove(&self.tenant) {
            admitted.insert(self.tenant, count - 1);
        }
    }
}

/// Both ends of a request hold it, and it is freed as soon as either lets go: a client that has its
/// answer can ask again at once, and one that never reads does not keep its permit.
#[derive(Clone)]
pub(crate) struct AdmissionPermit(Arc<Mutex<Option<Place>>>);

impl AdmissionPermit {
    /// For a sequence that another one's permit covers.
    pub fn covered() -> Self {
        Self(Arc::default())
    }

    pub fn release(&self) {
        lock(&self.0).take();
    }
}

impl Drop for AdmissionPermit {
    fn drop(&mut self) {
        self.release();
    }
}
