//! `tailrace run` with no prompt.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Result, bail};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tailrace::{Error, ErrorKind, EventStream, Generate, Image, Message, Prompt, Request};
use tokio::runtime::Runtime;

use super::answer::Transcript;
use super::note;

/// Earlier turns are forgotten before an answer is left less than this share of the context.
const ANSWER_SHARE: usize = 4;

const HELP: &str = "\
/clear   Start afresh
/help    Show this
/bye     End the chat, as Ctrl-D does
Ctrl-C   End an answer";

/// Each turn is `settings`, with the messages so far as its prompt. The `images` go with a chat's first question.
pub fn main(
    model: &dyn Generate,
    mut settings: Request,
    system: Option<Message>,
    images: Vec<Image>,
    runtime: &Runtime,
) -> Result<()> {
    if model.model().embedding_size.is_some() {
        bail!("this model embeds; give a text as PROMPT, or `-` to read it from standard input");
    } else if model.model().is_reranker {
        bail!("this model reranks; give a query as PROMPT, and each text to score as --document");
    } else if model.model().is_classifier {
        bail!("this model classifies; give a text as PROMPT, or `-` to read it from standard input");
    } else if !model.model().has_chat_template {
        bail!("this model has no chat template that works; give a PROMPT, or --chat-template");
    }
    settings.required_room =
        (model.model().context.unwrap_or(0) / ANSWER_SHARE).min(settings.max_tokens.unwrap_or(usize::MAX));
    settings.prompt = Prompt::Chat(Vec::from_iter(system));
    let (mut editor, mut messages) = (DefaultEditor::new()?, Vec::new());
    note("Ctrl-C ends an answer, and /bye the chat. /help has more.");
    loop {
        let line = match editor.readline(">>> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        editor.add_history_entry(&line)?;
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/clear" => messages.clear(),
            "/help" | "/?" => note(HELP),
            "/bye" | "/exit" | "/quit" => return Ok(()),
            text => {
                let question = question(text, if messages.is_empty() { images.clone() } else { Vec::new() });
                runtime.block_on(take_turn(model, &settings, &mut messages, question))?;
            }
        }
    }
}

pub fn question(text: &str, images: Vec<Image>) -> Message {
    let mut message = Message::new("user", text);
    message.images = images;
    message
}

async fn take_turn(
    model: &dyn Generate,
    settings: &Request,
    messages: &mut Vec<Message>,
    question: Message,
) -> Result<()> {
    messages.push(question);
    let mut transcript = Transcript::default();
    let answer = async { transcript.follow(ask(model, settings, messages).await?, Instant::now(), true).await };
    let result = tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => Ok(()),
        result = answer => result.map(drop),
    };
    writeln!(io::stdout())?;
    match transcript.text.is_empty() {
        true => _ = messages.pop(),
        false => messages.push(Message::new("assistant", transcript.text)),
    }
    match result {
        Err(error) if error.is::<Error>() => note(format_args!("error: {error}")),
        other => other?,
    }
    Ok(())
}

/// Forgets as few of the first turns as it takes to fit the context. The prompt of `settings` is the system's, and stays.
async fn ask(model: &dyn Generate, settings: &Request, messages: &mut Vec<Message>) -> Result<EventStream, Error> {
    let mut first = 0;
    loop {
        let (mut request, is_alone) = (settings.clone(), first + 1 == messages.len());
        if let Prompt::Chat(chat) = &mut request.prompt {
            chat.extend_from_slice(&messages[first..]);
        }
        request.required_room = if is_alone { 0 } else { request.required_room };
        match model.generate(request).await {
            Err(error) if error.kind() == ErrorKind::Invalid && !is_alone => first += 2,
            Err(error) => return Err(error),
            Ok(events) => {
                if messages.drain(..first).len() > 0 {
                    note("(the context is full, so the first turns are forgotten)");
                }
                return Ok(events);
            }
        }
    }
}
