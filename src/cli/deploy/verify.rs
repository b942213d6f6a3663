//! The requests that prove an endpoint.

use tailrace::{
    Answer, Dialect, EmbedOptions, Error, ErrorKind, Generate, Message, Prompt, RemoteOptions, Request, Task,
};
use tailrace_client::Client;
use tailrace_deploy::Order;
use tailrace_open::flags::aws_args::AwsArgs;

const PROMPT: &str = "Once upon a time";
const NEW_TOKENS: usize = 8;
const SHOWN_CHARS: usize = 80;

/// What a model does.
#[derive(Clone, Copy)]
pub enum Role {
    /// It chats if it has a chat template.
    Generator {
        chats: bool,
    },
    Classifier,
    Embedder,
    Reranker,
}

#[derive(Clone, Copy)]
enum Probe {
    /// `None` is a prompt that both TGI and LMI take.
    Predict(Option<Dialect>),
    /// These two have TEI's bodies, which Tailrace takes too.
    Embed,
    Rerank,
}

/// Those to try, in order.
fn probes(given: Option<Dialect>, role: Option<Role>) -> Vec<Probe> {
    match (role, given) {
        (Some(Role::Generator { .. }), _) => vec![Probe::Predict(None)],
        (Some(Role::Classifier), _) => vec![Probe::Predict(Some(Dialect::Labels))],
        (Some(Role::Embedder), _) => vec![Probe::Embed],
        (Some(Role::Reranker), _) => vec![Probe::Rerank],
        (None, Some(Dialect::Tei)) => vec![Probe::Embed, Probe::Rerank],
        (None, Some(_)) => vec![Probe::Predict(given)],
        (None, None) => {
            let dialects = [None, Some(Dialect::OpenAi), Some(Dialect::Text), Some(Dialect::Labels)];
            dialects.map(Probe::Predict).into_iter().chain([Probe::Embed, Probe::Rerank]).collect()
        }
    }
}

/// What `tailrace run` calls the model or the adapter of this name.
pub fn target_of(order: &Order, name: &str) -> String {
    match order.has_components() {
        true => format!("sagemaker://{}/{name}", order.name),
        false => format!("sagemaker://{}", order.name),
    }
}

pub struct Verifier<'a> {
    pub order: &'a Order,
    /// Of each model, if it was read.
    pub roles: &'a [Option<Role>],
    pub dialect: Option<Dialect>,
    pub aws_args: &'a AwsArgs,
}

impl Verifier<'_> {
    /// Calls each model and each adapter, and returns the first one's answer.
    pub async fn ask_all(&self) -> Result<String, String> {
        let mut first = None;
        for (model, &role) in self.order.models.iter().zip(self.roles) {
            for name in [&model.name].into_iter().chain(&model.adapters) {
                let answer = ask(&target_of(self.order, name), self.aws_args, &probes(self.dialect, role)).await?;
                first.get_or_insert(answer);
            }
        }
        Ok(first.unwrap_or_default())
    }
}

/// Returns the start of the first answer, or else the first error.
async fn ask(target: &str, aws_args: &AwsArgs, probes: &[Probe]) -> Result<String, String> {
    let mut errors = Vec::new();
    for &probe in probes {
        match send(probe, target, aws_args).await {
            Ok(text) => return Ok(text.chars().take(SHOWN_CHARS).collect()),
            Err(error) if [ErrorKind::Denied, ErrorKind::NotFound, ErrorKind::TimedOut].contains(&error.kind()) => {
                return Err(error.to_string());
            }
            Err(error) => errors.push(error.to_string()),
        }
    }
    let hint = if probes.len() > 1 { "; if it takes another body, give --dialect or --no-verify" } else { "" };
    Err(errors.into_iter().next().unwrap_or_default() + hint)
}

async fn send(probe: Probe, target: &str, aws_args: &AwsArgs) -> Result<String, Error> {
    let mut options = RemoteOptions::default();
    (options.region, options.role_arn) = (aws_args.region.clone(), aws_args.role_arn.clone());
    options.dialect = if let Probe::Predict(dialect) = probe { dialect } else { Some(Dialect::Tei) };
    let (prompt, task) = match probe {
        Probe::Predict(Some(Dialect::OpenAi)) => (Prompt::Chat(vec![Message::new("user", PROMPT)]), Task::Predict),
        Probe::Predict(_) => (Prompt::Text(PROMPT.to_owned()), Task::Predict),
        Probe::Embed => (Prompt::Text(PROMPT.to_owned()), Task::Embed(EmbedOptions::default())),
        Probe::Rerank => (Prompt::Pair(PROMPT.to_owned(), PROMPT.to_owned()), Task::Rerank),
    };
    let mut request = Request::new(prompt);
    request.task = task;
    request.max_tokens = Some(NEW_TOKENS);
    (request.implied.max_tokens, request.implied.temperature) = (true, true);
    let client = Client::new(target, options)?;
    let answer = Answer::collect(client.generate(request).await?).await?;
    Ok(match probe {
        Probe::Predict(_) => answer.text(),
        Probe::Embed => format!("a vector of {} dimensions", answer.end.embedding.len()),
        Probe::Rerank => answer.end.labels.iter().map(|label| format!("a score of {:.4}", label.probability)).collect(),
    })
}
