//! A request, written for a remote endpoint.

use tailrace_core::{Error, Request, Task};

use crate::settings::{self, Settings};
use crate::{Dialect, JSON, converse, jumpstart, labels, lmi, openai, text, tgi};

#[derive(Clone, Debug)]
pub struct Outgoing {
    pub content_type: &'static str,
    pub accept: Option<&'static str>,
    pub body: Vec<u8>,
    pub is_streamed: bool,
    /// If not, the caller must watch for the stop strings itself.
    pub has_stop_strings: bool,
    /// What the reply may begin with, before its answer.
    pub echo: String,
}

impl Outgoing {
    /// For a request with no limit, where the far side's own would be 16 or 30.
    pub const PLENTY_OF_TOKENS: usize = settings::PLENTY_OF_TOKENS;

    /// A body that its caller has written.
    pub fn verbatim(body: &str, is_streamed: bool) -> Self {
        Self {
            content_type: JSON,
            accept: None,
            body: body.into(),
            is_streamed,
            has_stop_strings: false,
            echo: String::new(),
        }
    }

    /// `model` is the name that an OpenAI server knows it by.
    pub fn new(dialect: Dialect, request: &Request, model: Option<&str>, stream: bool) -> Result<Self, Error> {
        if request.task != Task::Predict {
            return Err(Error::invalid(
                "a text to embed or rerank is sent in a batch; give it to a client's `generate`",
            ));
        }
        let mut settings = Settings::of(request, dialect);
        let is_streamed = stream && !matches!(dialect, Dialect::JumpStart | Dialect::Labels);
        let (mut content_type, mut accept, mut echo) = (JSON, None, "");
        let body = match dialect {
            Dialect::OpenAi => openai::write_request(request, &mut settings, model, stream)?.to_string(),
            Dialect::Tgi => tgi::write_request(request, &mut settings, stream)?.to_string(),
            Dialect::Lmi | Dialect::LmiOutputs => lmi::write_request(request, &mut settings, stream)?.to_string(),
            Dialect::JumpStart => jumpstart::write_request(request, &mut settings)?.to_string(),
            Dialect::TorchServe | Dialect::Text => {
                (content_type, echo) = (text::CONTENT_TYPE, settings.text_prompt(request)?);
                echo.to_owned()
            }
            Dialect::Converse => converse::write_request(request, &mut settings)?.to_string(),
            Dialect::Responses | Dialect::Messages => {
                return Err(Error::invalid(format!("the dialect {dialect} is only served; call with openai")));
            }
            Dialect::Tei => {
                return Err(Error::invalid("the dialect tei only embeds and reranks; ask for that, or give another"));
            }
            Dialect::Labels => {
                accept = Some("application/json;verbose");
                match labels::write_request(request, &mut settings) {
                    Some(body) => body.to_string(),
                    None => {
                        content_type = "application/x-text";
                        settings.text_prompt(request)?.to_owned()
                    }
                }
            }
        };
        let has_stop_strings = settings.take("stop").is_none();
        settings.take("include_stop_str_in_output");
        settings.refuse_the_rest()?;
        Ok(Self {
            content_type,
            accept,
            body: body.into(),
            is_streamed,
            has_stop_strings,
            echo: echo.trim().to_owned(),
        })
    }
}
