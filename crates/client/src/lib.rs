//! A remote endpoint as a [`Generate`]: `http(s)://...` or `sagemaker://name` in any dialect, or `bedrock://model`.

mod account;
mod answer;
mod batches;
mod refusal;
mod sagemaker;
mod secrets;
mod sending;
mod target;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use reqwest::redirect::Policy;
use tailrace_aws::{install_tls, root_cause, trust_ca_bundle};
use tailrace_core::{
    BoxFuture, Error, ErrorKind, EventStream, Generate, Message, ModelInfo, Prompt, Request, Stats, Task,
};
pub use tailrace_wire::Dialect;
use tailrace_wire::{Outgoing, is_context_overflow};

use crate::answer::Listener;
use crate::sagemaker::Waking;
pub use crate::secrets::Secrets;
use crate::target::{Purpose, Target};

/// The endpoint is not sent more requests to generate than this at once.
const REQUESTS_AT_ONCE: usize = 128;

#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Of requests. Without one it follows from the URL and the prompt, and a reply may be in any.
    pub dialect: Option<Dialect>,
    /// Whether to ask for a stream, where the dialect has one.
    pub stream: bool,
    /// The `model` of an OpenAI request.
    pub model: Option<String>,
    /// A bearer token, for a URL.
    pub api_key: Option<String>,
    pub region: Option<String>,
    pub role_arn: Option<String>,
    pub variant: Option<String>,
    pub inference_component: Option<String>,
    pub custom_attributes: Option<String>,
    /// Call a SageMaker endpoint through its OpenAI route, with a bearer token.
    pub openai_route: bool,
    /// They replace any of the same name.
    pub headers: Vec<(String, String)>,
    /// A text prompt is the whole body, and the URL is used as it is.
    pub verbatim: bool,
    /// Credentials that such a body holds. Like those of the URL and the headers, they are struck out of errors.
    pub secrets: Vec<String>,
    pub connect_timeout: Duration,
    /// For the reply's head, and then for each of its parts.
    pub idle_timeout: Duration,
    /// For a SageMaker endpoint to wake from zero, or to begin a request in its queue.
    pub wake_timeout: Duration,
    /// Further attempts, which are made only before the reply has begun.
    pub retries: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            dialect: None,
            stream: true,
            model: None,
            api_key: None,
            region: None,
            role_arn: None,
            variant: None,
            inference_component: None,
            custom_attributes: None,
            openai_route: false,
            headers: Vec::new(),
            verbatim: false,
            secrets: Vec::new(),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(120),
            wake_timeout: Duration::from_secs(30 * 60),
            retries: 2,
        }
    }
}

impl std::fmt::Debug for Options {
    /// Without the key.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Options").field("dialect", &self.dialect).field("stream", &self.stream).finish_non_exhaustive()
    }
}

pub struct Client {
    info: ModelInfo,
    target: Target,
    options: Options,
    http: reqwest::Client,
    waking: Waking,
    /// Each open answer holds a clone.
    in_use: Arc<()>,
}

impl Client {
    pub fn is_remote(target: &str) -> bool {
        target::scheme(target).is_some()
    }

    /// Nothing is sent, and no credentials are looked for, before the first request.
    pub fn new(target: &str, mut options: Options) -> Result<Self, Error> {
        let target = Target::parse(target, &options)?;
        if target.is_bedrock() {
            options.dialect = Some(Dialect::Converse);
        }
        if target.endpoint().is_some_and(|endpoint| endpoint.uses_openai_route)
            && *options.dialect.get_or_insert(Dialect::OpenAi) != Dialect::OpenAi
        {
            return Err(Error::invalid("--openai-route takes only the dialect openai; leave out one of the two"));
        }
        install_tls();
        let http = reqwest::Client::builder().user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")));
        let http = if target.is_url() { http } else { trust_ca_bundle(http).map_err(account::denied)? };
        let http = http.redirect(Policy::none()).connect_timeout(options.connect_timeout).build();
        let info = ModelInfo {
            id: target.to_string(),
            has_chat_template: true,
            reads_images: true,
            is_classifier: options.dialect == Some(Dialect::Labels),
            device: "remote".to_owned(),
            ..ModelInfo::default()
        };
        let http = http
            .map_err(|error| Error::new(ErrorKind::Failed, format!("cannot set up HTTPS: {}", root_cause(&error))))?;
        let waking = Waking::new(options.wake_timeout);
        Ok(Self { info, target, options, http, waking, in_use: Arc::default() })
    }

    /// Whether the endpoint is known to lay out chats by itself.
    pub fn takes_messages(&self) -> bool {
        matches!(self.dialect(), Some(Dialect::OpenAi | Dialect::Converse)) && !self.target.is_for_prompts()
    }

    /// The dialect that the options give, or that the target's URL shows.
    pub fn dialect_of(target: &str, options: &Options) -> Option<Dialect> {
        options.dialect.or_else(|| Target::parse(target, options).ok()?.dialect())
    }

    fn dialect(&self) -> Option<Dialect> {
        self.options.dialect.or(self.target.dialect())
    }

    /// The credentials that it sends.
    pub fn secrets(&self) -> Arc<Secrets> {
        self.target.secrets()
    }

    async fn call(&self, mut request: Request) -> Result<EventStream, Error> {
        if request.task != Task::Predict {
            return self.call_in_batches(vec![request]).await?.pop().ok_or_else(Error::bug);
        }
        request.validate()?;
        if let Prompt::Text(text) = &request.prompt
            && !self.options.verbatim
            && self.target.endpoint().is_some_and(|endpoint| endpoint.uses_openai_route)
        {
            // That route only chats.
            request.prompt = Prompt::Chat(vec![Message::new("user", text)]);
        }
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let dialect = match self.dialect() {
            _ if self.options.verbatim && !self.target.is_bedrock() => Dialect::Text,
            Some(known) => known,
            // TGI, LMI and vLLM all take `messages`.
            None if is_chat => Dialect::OpenAi,
            None => as_tgi_and_lmi_read_it(&mut request)?,
        };
        let in_use = Arc::clone(&self.in_use);
        let purpose = if is_chat { Purpose::Chat } else { Purpose::Prompt };
        loop {
            let sent = self.send(dialect, purpose, |may_stream| self.write(dialect, &request, may_stream)).await;
            match sent {
                Ok((reply, outgoing)) => {
                    return Ok(Listener::new(reply, dialect, request, outgoing, &self.options, in_use).into_stream());
                }
                Err(error) => {
                    let may_retry = dialect == Dialect::OpenAi && self.options.retries > 0;
                    if !(may_retry && leave_out_refused(&mut request, &error)) {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn write(&self, dialect: Dialect, request: &Request, may_stream: bool) -> Result<Outgoing, Error> {
        let stream = self.options.stream && may_stream;
        match &request.prompt {
            Prompt::Text(body) if self.options.verbatim => Ok(Outgoing::verbatim(body, stream)),
            _ => Outgoing::new(dialect, request, self.options.model.as_deref(), stream),
        }
    }
}

/// Takes out of a request what an OpenAI server has refused and the answer does not need. Says whether there was any.
fn leave_out_refused(request: &mut Request, error: &Error) -> bool {
    // A named key's salt is unknown to some servers.
    if error.kind() == ErrorKind::Invalid && request.implied.cache_salt && error.message().contains("cache_salt") {
        return request.cache_salt.take().is_some();
    }
    // Agents ask for far more tokens than they need, and let the context end the answer. Asked without a limit, the
    // server gives the rest of its context, which the refusal has shown to be less.
    let needs_no_room = request.required_room == 0 && matches!(request.prompt, Prompt::Chat(_));
    needs_no_room && is_context_overflow(error) && request.max_tokens.take().is_some()
}

/// Both take `inputs`, and each passes over the parameters that only the other has.
fn as_tgi_and_lmi_read_it(request: &mut Request) -> Result<Dialect, Error> {
    if request.max_tokens.is_none() {
        request.max_tokens = Some(Outgoing::PLENTY_OF_TOKENS);
    }
    let unsure = |error| {
        Error::invalid(format!(
            "without --dialect, a prompt must suit both TGI and LMI, and {error}, or give --dialect, such as openai"
        ))
    };
    [Dialect::Lmi, Dialect::Tgi]
        .into_iter()
        .try_for_each(|dialect| Outgoing::new(dialect, request, None, true).map(drop))
        .map_err(unsure)?;
    Ok(Dialect::Tgi)
}

impl Generate for Client {
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        self.call(request).boxed()
    }

    fn generate_all(&self, requests: Vec<Request>) -> BoxFuture<'_, Result<Vec<EventStream>, Error>> {
        if requests.iter().all(|request| request.task != Task::Predict) {
            return self.call_in_batches(requests).boxed();
        }
        let calls = Vec::from_iter(requests.into_iter().map(|request| self.generate(request)));
        stream::iter(calls).buffered(REQUESTS_AT_ONCE).try_collect().boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.info
    }

    /// The endpoint is not asked.
    fn health(&self) -> Result<Stats, Error> {
        Ok(Stats { running: Arc::strong_count(&self.in_use) - 1, ..Stats::default() })
    }
}
