//! Responses' `truncation: "auto"`: a chat that is too long for the context loses its oldest turns.

use tailrace_core::{Error, EventStream, Generate, Message, Prompt, Request};
use tailrace_wire::is_context_overflow;

/// Only the model knows what fits, and it may be remote. So it is asked until it agrees.
pub(crate) async fn generate(model: &dyn Generate, mut request: Request) -> Result<EventStream, Error> {
    loop {
        let outcome = model.generate(request.clone()).await;
        let Prompt::Chat(messages) = &mut request.prompt else { return outcome };
        // An agent's loop has one task and many calls. The task stays, and the older calls go with their results.
        let mut shorten = || drop_older_half(messages, "user") || drop_older_half(messages, "assistant");
        if !(outcome.as_ref().is_err_and(is_context_overflow) && shorten()) {
            return outcome;
        }
    }
}

/// A turn runs from one message of the `role` to the next. What is before the first turn stays, and so does the last turn.
fn drop_older_half(messages: &mut Vec<Message>, role: &str) -> bool {
    let turns = Vec::from_iter((0..messages.len()).filter(|&index| messages[index].role == role));
    turns.len() > 1 && messages.drain(turns[0]..turns[turns.len() / 2]).count() > 0
}
