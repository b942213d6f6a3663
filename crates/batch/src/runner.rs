//! Keeps a model busy with a batch's lines.

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use tailrace_core::Error;

use crate::input::{Line, LineRequest};
use crate::record::{Record, Response};

/// No further line begins while those under way have this many bytes.
const MAX_OPEN_BYTES: usize = 64 << 20;

pub trait Answerer {
    /// Whether another line may begin while so many are under way, which is at least one.
    fn has_room(&self, num_open: usize) -> bool;

    /// A refusal of the line is a response. An error says that no line can be answered now, and stops the run.
    fn answer(&self, request: LineRequest, request_id: String) -> LocalBoxFuture<'_, Result<Response, Error>>;
}

/// Gives `keep` each line's record, in the order in which they are ready. An error of `keep` stops the run at once.
pub(crate) async fn run(
    mut lines: impl Iterator<Item = Result<Line, Error>>,
    answerer: &dyn Answerer,
    mut keep: impl FnMut(Record) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut open, mut open_bytes, mut trouble) = (FuturesUnordered::new(), 0, None);
    loop {
        while trouble.is_none()
            && (open.is_empty() || open_bytes < MAX_OPEN_BYTES && answerer.has_room(open.len()))
            && let Some(line) = lines.next()
        {
            let Line { number, id, custom_id, request } = line?;
            match request {
                Ok(request) => {
                    let bytes = request.body.get().len();
                    open_bytes += bytes;
                    open.push(async move {
                        let response = answerer.answer(request, id.spelled()).await;
                        (bytes, response.map(|response| Record::answered(id, custom_id, number, response)))
                    });
                }
                Err(problem) => keep(Record::unanswered(id, custom_id, number, "invalid_request", &problem))?,
            }
        }
        // After trouble, the lines that are under way still finish, so that their work is not lost.
        let Some((bytes, record)) = open.next().await else { return trouble.map_or(Ok(()), Err) };
        open_bytes -= bytes;
        match record {
            Ok(record) => keep(record)?,
            Err(error) => trouble = trouble.or(Some(error)),
        }
    }
}
