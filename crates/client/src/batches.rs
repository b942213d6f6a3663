//! Texts to embed or rerank, of which one call takes many.

use futures_util::{StreamExt, TryStreamExt, stream};
use tailrace_aws::root_cause;
use tailrace_core::{Error, ErrorKind, Event, EventStream, Request, Start};
use tailrace_wire::{Batch, DecodeError, Dialect};

use crate::Client;
use crate::answer::{self, Reply};
use crate::target::Purpose;

/// Enough to keep an endpoint busy while a reply is on its way.
const CALLS_AT_ONCE: usize = 4;
/// A batch of the longest vectors, written as decimals, takes a fifth of this.
const MAX_REPLY_BYTES: usize = 128 << 20;

impl Client {
    /// The work is done before this returns, so each stream has its answer already.
    pub(crate) async fn call_in_batches(&self, requests: Vec<Request>) -> Result<Vec<EventStream>, Error> {
        let dialect = if self.dialect() == Some(Dialect::Tei) { Dialect::Tei } else { Dialect::OpenAi };
        let _in_use = self.in_use.clone();
        let calls = Batch::split(dialect, &requests).into_iter().map(|batch| self.call_with(dialect, batch));
        stream::iter(Vec::from_iter(calls)).buffered(CALLS_AT_ONCE).try_concat().await
    }

    async fn call_with(&self, dialect: Dialect, batch: Batch<'_>) -> Result<Vec<EventStream>, Error> {
        let outgoing = batch.outgoing(self.options.model.as_deref())?;
        let purpose = if batch.reranks() { Purpose::Rerank } else { Purpose::Embed };
        let sent = self.send(dialect, purpose, |_| Ok(outgoing.clone())).await;
        let (reply, _) = sent.map_err(|error| from_text(batch.start, error))?;
        let variant = reply.variant();
        let ends = batch.read(&self.read_whole(reply).await?)?;
        let events =
            |end| [Ok(Event::Start(Start { variant: variant.clone(), ..Start::default() })), Ok(Event::End(end))];
        Ok(ends.into_iter().map(|end| stream::iter(events(end)).boxed()).collect())
    }

    async fn read_whole(&self, Reply { mut response, secrets }: Reply) -> Result<Vec<u8>, Error> {
        let (limit, mut bytes) = (self.options.idle_timeout, Vec::new());
        let truncated = |error: reqwest::Error| {
            let message = format!("the reply is truncated: {}", secrets.hide(&root_cause(&error)));
            Error::new(ErrorKind::Broken, message).with_code(DecodeError::Truncated.summary())
        };
        while let Some(chunk) =
            tokio::time::timeout(limit, response.chunk()).await.map_err(|_| answer::idle(limit))?.map_err(truncated)?
        {
            if bytes.len() + chunk.len() > MAX_REPLY_BYTES {
                let message = format!("the reply is over the limit of {} MiB", MAX_REPLY_BYTES >> 20);
                return Err(Error::new(ErrorKind::Broken, message).with_code("too_large"));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

/// An endpoint that names a bad text counts from the `start` of its own call.
fn from_text(start: usize, error: Error) -> Error {
    if start == 0 || error.kind() != ErrorKind::Invalid {
        return error;
    }
    let placed = Error::invalid(format!("in the call whose first text is number {start}, {error}"));
    error.code().into_iter().fold(placed, Error::with_code)
}
