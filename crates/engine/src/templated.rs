//! Lends a tokenizer and a chat template to a remote endpoint.

use std::sync::Arc;

use futures_util::FutureExt;
use tailrace_core::{BoxFuture, Error, EventStream, Generate, ModelInfo, NextTurn, Prompt, Request, Stats, TokenSpan};

use crate::input::lanes::Work;
use crate::text::Text;

pub struct Templated {
    text: Arc<Text>,
    remote: Box<dyn Generate>,
    lays_out_chats: bool,
}

impl Templated {
    /// Without `lays_out_chats`, chats go to the endpoint as messages.
    pub fn new(text: Text, remote: Box<dyn Generate>, lays_out_chats: bool) -> Self {
        Self { text: Arc::new(text), remote, lays_out_chats }
    }
}

fn as_prompt(text: &Text, mut request: Request) -> Result<Request, Error> {
    if let Prompt::Chat(messages) = &request.prompt {
        request.prompt = Prompt::Text(text.chat_as_text(messages, &request.chat)?);
        // The template has honoured these. Tools stay, to be refused: their calls would come back as text.
        request.chat.next_turn = NextTurn::default();
        request.chat.variables.clear();
    }
    Ok(request)
}

impl Generate for Templated {
    fn generate(&self, mut request: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        let text = Arc::clone(&self.text);
        async move {
            if self.lays_out_chats {
                request = Work::on_prompt(&request).run(move |_| as_prompt(&text, request)).await?;
            }
            self.remote.generate(request).await
        }
        .boxed()
    }

    fn model(&self) -> &ModelInfo {
        self.remote.model()
    }

    fn health(&self) -> Result<Stats, Error> {
        self.remote.health()
    }

    fn tokenize(&self, prompt: String) -> BoxFuture<'_, Result<Vec<TokenSpan>, Error>> {
        let text = Arc::clone(&self.text);
        Work::Text(prompt.len()).run(move |_| text.token_spans(&prompt)).boxed()
    }
}
