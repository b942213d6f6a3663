//! A model that answers with labels. Each text is read in one step, together with as many others as fit.

mod input;

use std::sync::{Arc, mpsc};

use futures_util::{FutureExt, StreamExt, stream};
use tailrace_core::{
    BoxFuture, End, Error, Event, EventStream, FinishReason, Generate, Label, ModelInfo, Piece, Request, ScoreFunction,
    Start, Stats, TokenSpan, Usage, filled,
};
use tailrace_model::{BLOCK_TOKENS, Backend, Batch, Logits, Output, Scoring, TextFiles, Want};
use tokio::sync::oneshot;

use self::input::{Encoder, Input};
use crate::admission::{Limits, Place, Places};
use crate::text::token_spans;
use crate::thread::{EngineThread, Turns, stopped};
use crate::{Options, describe, not_finite, off_thread};

pub struct Classifier {
    info: ModelInfo,
    encoder: Arc<Encoder>,
    limits: Limits,
    places: Places,
    max_batch: usize,
    jobs: mpsc::Sender<Job>,
    thread: EngineThread,
}

struct Job {
    input: Input,
    function: Option<ScoreFunction>,
    /// `None` if the logits are not finite.
    reply: oneshot::Sender<Option<Scores>>,
    place: Place,
}

struct Scores {
    labels: Vec<Label>,
    /// The index of the label with the largest logit.
    best: usize,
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
            encoder: Arc::new(Encoder::new(files, context, head.token_types)?),
            limits: Limits { context, kv_tokens: context, vocab_size: capacity.vocab_size },
            places: Places::new(max_requests),
            max_batch: capacity.max_batch,
            jobs,
            thread: EngineThread::spawn(options, capacity, move |turns| run(backend, turns, &head, &queue))?,
        })
    }

    async fn admit(&self, mut request: Request) -> Result<EventStream, Error> {
        let (place, encoder, limits) = (self.places.take()?, Arc::clone(&self.encoder), self.limits);
        let function = request.classify.function;
        (request.max_tokens, request.required_room) = (Some(0), 0);
        let input = off_thread(move || {
            let input = encoder.encode(&request)?;
            limits.check(&input.ids, &request).map(|_| input)
        })
        .await?;
        let (usage, (reply, labels)) =
            (filled!(Usage { prompt_tokens: Some(input.ids.len()), completion_tokens: Some(0) }), oneshot::channel());
        self.jobs.send(Job { input, function, reply, place }).map_err(|_| stopped())?;
        let events = labels.map(move |labels| match labels {
            Ok(Some(labels)) => tell(labels, usage).map(Ok).into(),
            Ok(None) => vec![Err(not_finite())],
            Err(_) => vec![Err(stopped())],
        });
        Ok(events.map(stream::iter).flatten_stream().boxed())
    }
}

fn score(head: &tailrace_model::Classifier, function: Option<ScoreFunction>, logits: Logits<'_>) -> Scores {
    let scoring = match function {
        None => head.scoring,
        Some(ScoreFunction::Softmax) => Scoring::Softmax,
        Some(ScoreFunction::Sigmoid) => Scoring::Sigmoid,
        Some(_) => Scoring::Logits,
    };
    let label = |(name, &logit): (&String, &f32)| {
        let probability = match scoring {
            Scoring::Softmax => libm::expf(logit - logits.log_sum_exp),
            Scoring::Sigmoid => 1.0 / (1.0 + libm::expf(-logit)),
            Scoring::Logits => logit,
        };
        filled!(Label { name: name.clone(), probability })
    };
    Scores { labels: head.labels.iter().zip(logits.values).map(label).collect(), best: logits.arg_max as usize }
}

fn tell(Scores { labels, best }: Scores, usage: Usage) -> [Event; 3] {
    let piece =
        filled!(Piece { text: labels.get(best).map(|label| label.name.clone()).unwrap_or_default(), is_last: true });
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
            if jobs.len() == capacity.max_batch || batch.tokens().len() + job.input.ids.len() > capacity.step_tokens {
                left_over = Some(job);
                break;
            }
            let (own, rest) = free.split_at(job.input.ids.len().div_ceil(BLOCK_TOKENS));
            batch.push(
                0,
                own,
                job.input.ids.iter().copied().zip([Want::Logits].into_iter().chain(std::iter::repeat(Want::Nothing))),
            );
            batch.set_token_types(&job.input.token_types);
            jobs.push(job);
            free = rest;
        }
        if jobs.is_empty() {
            continue;
        }
        let mut jobs = jobs.into_iter();
        let mut answer = |_, output: Output<'_>| {
            let Some(Job { function, reply, place, .. }) = jobs.next() else { return };
            place.release();
            let Output::Logits(logits) = output else { return drop(reply.send(None)) };
            _ = reply.send(Some(score(head, function, logits)));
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
        let encoder = Arc::clone(&self.encoder);
        off_thread(move || token_spans(&encoder.tokenizer, &text)).boxed()
    }
}
