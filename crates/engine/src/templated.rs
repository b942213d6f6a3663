//! Lends a tokenizer and a chat template to a remote endpoint.

use std::sync::Arc;

use futures_util::FutureExt;
use tailrace_core::{
    BoxFuture, ChatOptions, Error, EventStream, Generate, ModelInfo, Prompt, PromptToken, Request, Stats, TokenSpan,
    ToolChoice,
};

use crate::input::lanes::Work;
use crate::input::{MAX_COUNTED_TOKENS, refuse_images};
use crate::output::parsed;
use crate::reply::ReplyParser;
use crate::syntax::Layout;
use crate::text::{Text, detokenize, spelled};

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

    async fn lay_out(&self, request: Request) -> Result<(Request, Option<ReplyParser>), Error> {
        let (text, lays_out_chats) = (Arc::clone(&self.text), self.lays_out_chats);
        if !matches!(request.prompt, Prompt::Chat(_)) || !(lays_out_chats || request.chat.keeps_order) {
            return Ok((request, None));
        }
        // The endpoint's client validates too, but a prompt no longer has the chat's options.
        request.validate()?;
        let prepare = if lays_out_chats { as_prompt } else { in_order };
        Work::on_prompt(&request).run(move |_| prepare(&text, request)).await
    }
}

/// The endpoint lays the chat out itself, and knows nothing of keeping its order.
fn in_order(text: &Text, mut request: Request) -> Result<(Request, Option<ReplyParser>), Error> {
    if let Prompt::Chat(messages) = &mut request.prompt {
        text.keep_order(messages, &request.chat);
    }
    Ok((request, None))
}

/// With the parser that finds the reasoning and the calls in its answer, if that is possible.
fn as_prompt(text: &Text, mut request: Request) -> Result<(Request, Option<ReplyParser>), Error> {
    let Prompt::Chat(messages) = &request.prompt else { return Ok((request, None)) };
    let (prompt, layout) = text.chat_as_text(messages, &request.chat)?;
    let (may_call, may_reason) = (layout.call_syntax().is_some(), layout.reasoning_syntax().is_some());
    let parser = match obstacle_to_parsing(text, &request, &layout)? {
        Some(obstacle) if may_call => {
            let message = format!("an endpoint that is sent chats as plain text {obstacle}, or give --dialect openai");
            return Err(Error::invalid(message));
        }
        Some(_) => None,
        None => (may_call || may_reason).then(|| ReplyParser::new(layout, &request)),
    };
    request.prompt = Prompt::Text(prompt);
    // The template has honoured all of these.
    request.chat = ChatOptions::default();
    Ok((request, parser))
}

fn obstacle_to_parsing(text: &Text, request: &Request, layout: &Layout) -> Result<Option<&'static str>, Error> {
    Ok(if matches!(request.chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_)) {
        Some("cannot be made to call a tool; leave out `tool_choice`")
    } else if request.constraint.is_some() {
        Some("holds its whole answer to a schema, so it could call no tool; leave out `tools` or the schema")
    } else if text.token_ids(&layout.markup(), false)?.into_iter().any(|id| text.is_special(id)) {
        Some("drops the special tokens that mark this model's calls or reasoning; leave out `tools`")
    } else {
        None
    })
}

fn read(events: EventStream, parser: Option<ReplyParser>) -> EventStream {
    match parser {
        Some(parser) => parsed(events, parser),
        None => events,
    }
}

impl Generate for Templated {
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        async move {
            let (request, parser) = self.lay_out(request).await?;
            Ok(read(self.remote.generate(request).await?, parser))
        }
        .boxed()
    }

    fn generate_all(&self, requests: Vec<Request>) -> BoxFuture<'_, Result<Vec<EventStream>, Error>> {
        async move {
            let mut laid_out = (Vec::new(), Vec::new());
            for request in requests {
                laid_out.extend([self.lay_out(request).await?]);
            }
            let (requests, parsers) = laid_out;
            let answers = self.remote.generate_all(requests).await?;
            Ok(answers.into_iter().zip(parsers).map(|(events, parser)| read(events, parser)).collect())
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

    fn prompt_tokens(&self, request: Request) -> BoxFuture<'_, Result<Vec<PromptToken>, Error>> {
        let text = Arc::clone(&self.text);
        let count = move |request: &Request| {
            refuse_images(request, "a gateway cannot count their tokens")?;
            Ok(spelled(text.tokenizer(), &text.encode(request, MAX_COUNTED_TOKENS)?.ids))
        };
        Work::on_prompt(&request).run(move |_| count(&request)).boxed()
    }

    fn detokenize(&self, ids: Vec<u32>) -> BoxFuture<'_, Result<String, Error>> {
        let text = Arc::clone(&self.text);
        Work::Text(ids.len()).run(move |_| detokenize(text.tokenizer(), &ids)).boxed()
    }
}
