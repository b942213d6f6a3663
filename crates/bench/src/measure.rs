//! Times one request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tailrace_core::{Error, ErrorKind, Event, EventStream, Generate, Piece, Request, Task, Token, Usage};

use crate::Subject;
use crate::counter::CountedBy;
use crate::folder::Record;
use crate::prompts::Item;

/// An answer with more than this is taken for one that never ends.
const MAX_ANSWER_BYTES: usize = 16 << 20;
const MAX_CHUNKS: usize = 1 << 20;

pub(crate) struct Measured {
    pub number: i64,
    pub item: Arc<Item>,
    /// What its times run from: in an open loop the planned start, so that a late send hides nothing.
    pub began: Instant,
    /// How late it was sent.
    pub lag: Duration,
    pub ended: Instant,
    pub heard: Heard,
    pub outcome: Result<Usage, Error>,
}

#[derive(Default)]
pub(crate) struct Heard {
    chunks: Vec<Chunk>,
    text: String,
    pub variant: Option<String>,
}

struct Chunk {
    at: Instant,
    /// It holds nothing to show: it is a token without text, or it only keeps the connection alive.
    is_blank: bool,
    /// By the endpoint's running count.
    num_tokens: Option<usize>,
}

/// When an answer's tokens came.
struct Timing {
    first: Instant,
    last: Instant,
    gaps_us: Vec<u32>,
    /// Those that came after the first chunk, if there were others.
    later_tokens: Option<usize>,
}

fn holds_a_token(piece: &Piece) -> bool {
    !piece.text.is_empty()
        || !piece.reasoning.is_empty()
        || !piece.tool_calls.is_empty()
        || piece.token != Token::default()
        || piece.num_tokens.is_some_and(|count| count > 0)
}

impl Heard {
    fn add(&mut self, piece: &Piece, at: Instant) {
        let is_blank = !holds_a_token(piece);
        self.chunks.push(Chunk { at, is_blank, num_tokens: piece.num_tokens });
        self.text.extend([&*piece.reasoning, &piece.text]);
    }

    pub async fn listen(&mut self, model: &dyn Generate, mut requests: Vec<Request>) -> Result<Usage, Error> {
        if let Some(request) = requests.pop_if(|request| request.task == Task::Predict) {
            return self.follow(model.generate(request).await?).await;
        }
        let mut prompt_tokens = Some(0_usize);
        for events in model.generate_all(requests).await? {
            let counted = self.follow(events).await?.prompt_tokens;
            prompt_tokens = prompt_tokens.zip(counted).map(|(sum, count)| sum.saturating_add(count));
        }
        // A reranker's label is no answer to show.
        self.text.clear();
        Ok(Usage { prompt_tokens, completion_tokens: Some(0), ..Usage::default() })
    }

    async fn follow(&mut self, mut events: EventStream) -> Result<Usage, Error> {
        while let Some(event) = events.next().await {
            match event? {
                Event::Start(start) => self.variant = start.variant,
                Event::Piece(piece) => {
                    self.add(&piece, Instant::now());
                    if self.text.len() > MAX_ANSWER_BYTES || self.chunks.len() > MAX_CHUNKS {
                        return Err(Error::new(ErrorKind::TooLarge, "the answer is over 16 MiB, or a million chunks"));
                    }
                }
                Event::End(end) => return Ok(end.usage),
            }
        }
        Err(Error::new(ErrorKind::Broken, "the answer was cut off").with_code("truncated"))
    }
}

impl Timing {
    /// `stated_tokens` is the endpoint's own count, and `tokens` the best that there is.
    fn of(mut chunks: Vec<Chunk>, stated_tokens: Option<usize>, tokens: Option<usize>) -> Option<Self> {
        // Blank chunks are tokens if that makes a chunk for each one. An end token may have none.
        let are_all_tokens = stated_tokens.is_some_and(|stated| stated == chunks.len() || stated == chunks.len() + 1);
        chunks.retain(|chunk| are_all_tokens || !chunk.is_blank);

        let (first, last) = (chunks.first()?, chunks.last()?);
        let gap = |pair: &[Chunk]| (pair[1].at - pair[0].at).as_micros().try_into().unwrap_or(u32::MAX);
        // Tokens that came all at once say nothing of the pace.
        let later_tokens = tokens.filter(|&tokens| tokens > 1 && chunks.len() > 1).map(|tokens| {
            let in_first = first.num_tokens.filter(|count| (1..tokens).contains(count));
            tokens - in_first.unwrap_or(1)
        });
        Some(Self { first: first.at, last: last.at, gaps_us: chunks.windows(2).map(gap).collect(), later_tokens })
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub(crate) fn kind_of(error: &Error) -> String {
    match (error.code(), error.kind()) {
        (_, ErrorKind::TimedOut) => "timeout".to_owned(),
        (Some(status), _) if status.parse::<u16>().is_ok() => format!("http_{status}"),
        (Some(code), _) if code.len() <= 40 && !code.contains(' ') => code.to_owned(),
        (_, ErrorKind::Failed) => "model_error".to_owned(),
        (_, kind) => format!("{kind:?}").to_lowercase(),
    }
}

impl Measured {
    /// `start_s` is on the run's own clock.
    pub fn into_record(self, run: usize, start_s: f64, subject: &Subject) -> Record {
        let Self { number, item, began, lag, ended, heard: Heard { chunks, text, .. }, outcome } = self;
        let text = subject.envelope.as_ref().and_then(|envelope| envelope.answer_in(&text)).unwrap_or(text);
        let mut record = Record {
            run,
            number,
            start_s,
            latency_ms: milliseconds(ended - began),
            lag_ms: milliseconds(lag),
            ..Record::default()
        };
        if subject.envelope.is_some() {
            (record.prompt, record.question, record.ground_truth) =
                (Some(item.text()), item.question.clone(), item.ground_truth.clone());
        }
        let usage = match outcome {
            Ok(usage) => usage,
            Err(error) => {
                // A denial may quote part of a credential, which no search for the whole would find.
                let message = if error.kind() == ErrorKind::Denied { "access was denied" } else { error.message() };
                return Record { error: Some(kind_of(&error)), message: Some(message.to_owned()), text, ..record };
            }
        };
        let stated = |count: Option<usize>| count.map(|count| (count, CountedBy::Endpoint));
        (record.prompt_tokens, record.prompt_counted_by) =
            stated(usage.prompt_tokens).or_else(|| subject.counter.count(&item.text(), true)).unzip();
        (record.output_tokens, record.output_counted_by) =
            stated(usage.completion_tokens).or_else(|| subject.counter.count(&text, false)).unzip();
        let timing = Timing::of(chunks, usage.completion_tokens, record.output_tokens);
        if let Some(Timing { first, last, gaps_us, later_tokens }) = timing.filter(|_| subject.about.is_streamed) {
            record.ttft_ms = Some(milliseconds(first - began));
            record.tpot_ms = later_tokens.map(|count| (milliseconds(last - first) / count as f64 * 1e4).round() / 1e4);
            record.gaps_us = gaps_us;
        }
        Record { cached_tokens: usage.cached_tokens, guessed_tokens: usage.guessed_tokens, text, ..record }
    }
}

#[cfg(test)]
mod tests {
    use tailrace_core::Prompt;

    use super::*;
    use crate::{About, Counter, Length};

    fn record(chunks_at_ms: &[u64], stated_tokens: Option<usize>) -> Record {
        record_of(chunks_at_ms.iter().map(|&ms| (ms, "a", None)), stated_tokens)
    }

    /// Each chunk is its time, its text and its tokens by the running count.
    fn record_of(chunks: impl Iterator<Item = (u64, &'static str, Option<usize>)>, stated: Option<usize>) -> Record {
        let (began, mut heard) = (Instant::now(), Heard::default());
        let at = |ms| began + Duration::from_millis(ms);
        for (ms, text, num_tokens) in chunks {
            heard.add(&Piece { text: text.to_owned(), num_tokens, ..Piece::default() }, at(ms));
        }
        let (name, target, parameters) = Default::default();
        let subject = Subject {
            about: About {
                name,
                target,
                is_streamed: true,
                instance_type: None,
                instances: 1,
                price: None,
                is_stand_in: None,
                parameters,
            },
            open: Box::new(|| Err(String::new())),
            is_remote: true,
            counter: Counter::None,
            watched: None,
            envelope: None,
            workloads: Vec::new(),
            loads: Vec::new(),
            length: Length::default(),
        };
        let item = Item::new(Prompt::Text(String::new())).into();
        let outcome = Ok(Usage { completion_tokens: stated, ..Usage::default() });
        Measured { number: 0, item, began, lag: Duration::ZERO, ended: at(700), heard, outcome }
            .into_record(0, 0.0, &subject)
    }

    #[test]
    fn chunks_are_not_tokens() {
        let nine = record(&[200, 300, 450, 600], Some(9));
        assert_eq!((nine.ttft_ms, nine.tpot_ms, nine.latency_ms), (Some(200.0), Some(50.0), 700.0));
        assert_eq!(nine.gaps_us, [100_000, 150_000, 150_000]);
        let uncounted = record(&[200, 300], None);
        assert_eq!((uncounted.output_tokens, uncounted.tpot_ms), (None, None));
        assert_eq!([record(&[200], Some(1)).tpot_ms, record(&[200], Some(9)).tpot_ms], [None; 2]);
        assert!(!holds_a_token(&Piece { is_last: true, ..Piece::default() }));
    }

    #[test]
    fn tokens_without_text_are_timed_and_keep_alives_are_not() {
        let times = |record: Record| (record.ttft_ms, record.tpot_ms);
        let eleven = |each| (0..11).map(move |index| (100 + 50 * index, if index < 8 { "" } else { "a" }, each));
        assert_eq!(times(record_of(eleven(Some(1)), Some(11))), (Some(100.0), Some(50.0)));
        assert_eq!(times(record_of(eleven(None), Some(11))), (Some(100.0), Some(50.0)));
        assert_eq!(times(record_of(eleven(None), Some(3))), (Some(500.0), Some(50.0)));
        let bursts = [(100, "a", Some(5)), (300, "b", Some(4))];
        assert_eq!(times(record_of(bursts.into_iter(), Some(9))), (Some(100.0), Some(50.0)));
    }
}
