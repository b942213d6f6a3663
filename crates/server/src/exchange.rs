//! One call, from admission to its last record. Dropping it, as a closed connection does, cancels the work.

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};
use tailrace_core::{Answer, Error, EventStream, Generate};
use tailrace_wire::{Call, Dialect, Reply, Writer};

pub(crate) struct Exchange {
    choices: Vec<EventStream>,
    writer: Box<dyn Writer>,
}

pub(crate) enum Output {
    Record(Bytes),
    /// Ends the stream. `is_told` if the records before it have said so in their dialect.
    Failure {
        error: Error,
        is_told: bool,
    },
}

impl Exchange {
    /// Admits all of the call's requests, or none. The error is the reply to send.
    pub async fn begin(model: &dyn Generate, call: Call) -> Result<Self, Reply> {
        let dialect = call.writer.dialect();
        // Unlike a full queue, this would not go away with a retry.
        if let Some(limit) = model.model().max_requests.filter(|&limit| call.requests.len() > limit) {
            let message = format!("this server takes {limit} prompts at once; send fewer, or raise --max-queue");
            return Err(dialect.error(&Error::invalid(message)));
        }
        let choices = try_join_all(call.requests.into_iter().map(|request| model.generate(request))).await;
        Ok(Self { choices: choices.map_err(|error| dialect.error(&error))?, writer: call.writer })
    }

    pub fn dialect(&self) -> Dialect {
        self.writer.dialect()
    }

    pub async fn whole(mut self) -> Result<Reply, Reply> {
        match try_join_all(self.choices.into_iter().map(Answer::collect)).await {
            Ok(answers) => Ok(self.writer.whole(answers)),
            Err(error) => Err(self.writer.dialect().error(&error)),
        }
    }

    pub fn stream(self) -> impl Stream<Item = Output> + Send + 'static {
        let numbered =
            self.choices.into_iter().enumerate().map(|(index, events)| events.map(move |event| (index, event)));
        let start = Some((stream::select_all(numbered), self.writer));
        let batches = stream::unfold(start, async |state| {
            let (mut events, mut writer) = state?;
            let (records, failure, rest) = match events.next().await {
                Some((index, Ok(event))) => (writer.event(index, event), None, Some((events, writer))),
                Some((_, Err(error))) => {
                    let told = writer.failure(&error);
                    let failure = Output::Failure { error, is_told: told.is_some() };
                    (told.unwrap_or_default(), Some(failure), None)
                }
                None => (writer.end(), None, None),
            };
            Some((stream::iter(records.into_iter().map(Output::Record).chain(failure)), rest))
        });
        batches.flatten()
    }
}
