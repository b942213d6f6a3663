//! A model that answers with labels. Each text is read in one step, together with as many others as fit.

use std::sync::{Arc, mpsc};

use futures_util::{FutureExt, StreamExt, stream};
use tailrace_core::{
    BoxFuture, End, Error, Event, EventStream, FinishReason, Generate, Label, ModelInfo, Piece, Prompt, Request, Start,
    Stats, TokenSpan, Usage, filled,
};
use tailrace_model::{BLOCK_TOKENS, Backend, Batch, Output, TextFiles, Want};
use tokenizers::Tokenizer;
use tokio::sync::oneshot;

use crate::admission::{Limits, Place, Places};
use crate::text::{read_tokenizer, token_spans, tokenize};
use crate::thread::{EngineThread, Turns, stopped};
use crate::{Options, describe, not_finite, off_thread};

/// Of text for each token of the context. No real text comes near it.
const MAX_BYTES_PER_TOKEN: usize = 128;

pub struct Classifier {
    info: ModelInfo,
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    places: Places,
    max_batch: usize,
    jobs: mpsc::Sender<Job>,
    thread: EngineThread,
}

struct Job {
    ids: Vec<u32>,
    /// `None` if the logits are not finite.
    reply: oneshot::Sender<Option<Vec<Label>>>,
    place: Place,
}

impl Classifier {
    pub fn start(
        id: &str,
        files: &TextFiles,
        head: tailrace_model::Classifier,
        backend: Box<dyn Backend>,
        options: &Options,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let (capacity, (jobs, queue)) = (backend.capacity(), mpsc::channel());
        let (context, max_requests) = (capacity.context, capacity.max_batch.saturating_add(options.max_queue));
        let mut info = describe(id, &*backend, context, max_requests);
        info.is_classifier = true;
        Ok(Self {
            info,
            tokenizer: Arc::new(read_tokenizer(&files.tokenizer)?),
            limits: Limits { context, kv_tokens: context, vocab_size: capacity.vocab_size },
            places: Places::new(max_requests),
            max_batch: capacity.max_batch,
            jobs,
            thread: EngineThread::spawn(options, capacity, move |turns| run(backend, turns, &head, &queue))?,
        })
    }

    async fn admit(&self, request: Request) -> Result<EventStream, Error> {
        let (place, tokenizer, limits) = (self.places.take()?, Arc::clone(&self.tokenizer), self.limits);
        let ids = off_thread(move || encode(&tokenizer, request, limits)).await?;
        let (usage, (reply, labels)) =
            (filled!(Usage { prompt_tokens: Some(ids.len()), completion_tokens: Some(0) }), oneshot::channel());
        self.jobs.send(Job { ids, reply, place }).map_err(|_| stopped())?;
        let events = labels.map(move |labels| match labels {
            Ok(Some(labels)) => tell(labels, usage).map(Ok).into(),
            Ok(None) => vec![Err(not_finite())],
            Err(_) => vec![Err(stopped())],
        });
        Ok(events.map(stream::iter).flatten_stream().boxed())
    }
}

fn encode(tokenizer: &Tokenizer, mut request: Request, limits: Limits) -> Result<Vec<u32>, Error> {
    let most = MAX_BYTES_PER_TOKEN * limits.context;
    let mut ids = match &request.prompt {
        Prompt::Tokens(ids) => ids.clone(),
        Prompt::Text(text) if text.len() > most && request.truncate.is_none() => {
            return Err(Error::invalid(format!("the text has over {most} bytes; shorten it, or ask for truncation")));
        }
        Prompt::Text(text) => tokenize(tokenizer, &text[..text.floor_char_boundary(most)], true)?,
        _ => return Err(Error::invalid("this model classifies, and cannot chat; send a plain text")),
    };
    // As in transformers, the start of the text is kept, and the marker after it.
    if let Some(kept) = request.truncate.map(|kept| kept.min(limits.context).max(2)).filter(|&kept| kept < ids.len()) {
        ids.drain(kept - 1..ids.len() - 1);
    }
    if ids.len() > limits.context {
        let (len, context) = (ids.len(), limits.context);
        return Err(Error::invalid(format!(
            "the text has {len} tokens, and the model reads {context}; shorten it, or ask for truncation"
        )));
    }
    (request.max_tokens, request.required_room) = (Some(0), 0);
    limits.check(&ids, &request).map(|_| ids)
}

fn tell(labels: Vec<Label>, usage: Usage) -> [Event; 3] {
    let likeliest = labels.iter().rev().max_by(|a, b| a.probability.total_cmp(&b.probability));
    let piece = filled!(Piece { text: likeliest.map(|label| label.name.clone()).unwrap_or_default(), is_last: true });
    [
        Event::Start(Start::default()),
        Event::Piece(piece),
        Event::End(filled!(End { reason: FinishReason::EndToken, usage, labels })),
    ]
}

fn run(
    mut backend: Box<dyn Backend>,
    turns: &Turns,
    head: &tailrace_model::Classifier,
    queue: &mpsc::Receiver<Job>,
) -> Result<(), tailrace_model::Error> {
    let capacity = backend.capacity();
    let (mut batch, blocks) = (Batch::new(capacity), Vec::from_iter(0..capacity.kv_blocks as u32));
    let mut left_over = None;
    while let Some(first) = left_over.take().or_else(|| queue.recv().ok()) {
        let (mut jobs, mut free) = (Vec::new(), &blocks[..]);
        batch.clear();
        for job in [first].into_iter().chain(queue.try_iter()).filter(|job| !job.reply.is_closed()) {
            if jobs.len() == capacity.max_batch || batch.tokens().len() + job.ids.len() > capacity.step_tokens {
                left_over = Some(job);
                break;
            }
            let (own, rest) = free.split_at(job.ids.len().div_ceil(BLOCK_TOKENS));
            batch.push(
                0,
                own,
                job.ids.iter().copied().zip([Want::Logits].into_iter().chain(std::iter::repeat(Want::Nothing))),
            );
            jobs.push(job);
            free = rest;
        }
        if jobs.is_empty() {
            continue;
        }
        let mut jobs = jobs.into_iter();
        let mut answer = |_, output: Output<'_>| {
            let Some(Job { reply, place, .. }) = jobs.next() else { return };
            place.release();
            let Output::Logits(logits) = output else { return drop(reply.send(None)) };
            let probability = |logit: f32| {
                if head.is_multi_label {
                    1.0 / (1.0 + libm::expf(-logit))
                } else {
                    libm::expf(logit - logits.log_sum_exp)
                }
            };
            let label = |(name, &logit): (&String, &f32)| {
                filled!(Label { name: name.clone(), probability: probability(logit) })
            };
            _ = reply.send(Some(head.labels.iter().zip(logits.values).map(label).collect()));
        };
        turns.take(|| backend.step(&batch, &mut answer))?;
    }
    Ok(())
}

impl Generate for Classifier {
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        self.admit(request).boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.info
    }

    fn health(&self) -> Result<Stats, Error> {
        let (taken, running) = (self.places.taken(), self.places.taken().min(self.max_batch));
        self.thread.check().map(|()| filled!(Stats { running, waiting: taken.saturating_sub(running) }))
    }

    fn tokenize(&self, text: String) -> BoxFuture<'_, Result<Vec<TokenSpan>, Error>> {
        let tokenizer = Arc::clone(&self.tokenizer);
        off_thread(move || token_spans(&tokenizer, &text)).boxed()
    }
}
