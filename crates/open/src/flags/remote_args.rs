use std::time::Duration;

use clap::builder::BoolishValueParser;
use tailrace_client::Dialect;

use super::aws_args::AwsArgs;
use super::seconds;
use crate::Options;

/// The flags of every command that may call a remote endpoint.
#[derive(clap::Args)]
#[command(next_help_heading = "Remote endpoint")]
pub struct RemoteArgs {
    /// tgi, lmi, lmi-outputs, jumpstart, openai, converse, torchserve, text, labels or tei. For a remote endpoint, the
    /// format that it takes. For a served model, the reply format for {"inputs": ...} requests, which TGI, LMI and
    /// JumpStart answer differently
    #[arg(long, env = "TAILRACE_DIALECT")]
    dialect: Option<Dialect>,

    /// A model whose chat template lays out chats, for an endpoint that takes only a prompt. A benchmark counts
    /// tokens with it
    #[arg(long, env = "TAILRACE_TOKENIZER", value_name = "MODEL")]
    tokenizer: Option<String>,

    #[command(flatten)]
    aws_args: AwsArgs,

    /// The production variant to call
    #[arg(long, alias = "target-variant", env = "TAILRACE_VARIANT", value_name = "NAME")]
    variant: Option<String>,

    /// The inference component to call
    #[arg(long, env = "TAILRACE_INFERENCE_COMPONENT", value_name = "NAME")]
    inference_component: Option<String>,

    /// For the container, such as accept_eula=true
    #[arg(long, env = "TAILRACE_CUSTOM_ATTRIBUTES", value_name = "TEXT")]
    custom_attributes: Option<String>,

    /// Call sagemaker:// through its OpenAI route, with a bearer token that is made from your AWS credentials
    #[arg(long, env = "TAILRACE_OPENAI_ROUTE", value_parser = BoolishValueParser::new())]
    openai_route: bool,

    /// The `model` of OpenAI requests [default: none is named]
    #[arg(long, env = "TAILRACE_REMOTE_MODEL", value_name = "NAME")]
    remote_model: Option<String>,

    /// A bearer token for a URL
    #[arg(long, env = "TAILRACE_REMOTE_KEY", value_name = "KEY", hide_env_values = true)]
    remote_key: Option<String>,

    /// Ask for whole replies; on SageMaker, call InvokeEndpoint
    #[arg(long, env = "TAILRACE_NO_STREAM", value_parser = BoolishValueParser::new())]
    no_stream: bool,

    /// [default: 10]
    #[arg(long, env = "TAILRACE_CONNECT_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    connect_timeout: Option<Duration>,

    /// The longest wait for a reply's next bytes [default: 120]
    #[arg(long, env = "TAILRACE_IDLE_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    idle_timeout: Option<Duration>,

    /// The longest wait for an endpoint to wake from zero, or to begin a request in its queue [default: 1800]
    #[arg(long, env = "TAILRACE_WAKE_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    wake_timeout: Option<Duration>,

    /// Further attempts, made only before a reply has begun [default: 2, and none in a benchmark]
    #[arg(long, env = "TAILRACE_RETRIES", value_name = "N")]
    retries: Option<u32>,
}

impl RemoteArgs {
    pub fn retries(&self) -> Option<u32> {
        self.retries
    }

    pub fn add_to(self, mut options: Options) -> Options {
        options.tokenizer = self.tokenizer;
        let remote = &mut options.remote;
        remote.dialect = self.dialect;
        remote.stream = !self.no_stream;
        remote.model = self.remote_model;
        remote.api_key = self.remote_key;
        remote.region = self.aws_args.region;
        remote.role_arn = self.aws_args.role_arn;
        remote.variant = self.variant;
        remote.inference_component = self.inference_component;
        remote.custom_attributes = self.custom_attributes;
        remote.openai_route = self.openai_route;
        remote.wake_timeout = self.wake_timeout.unwrap_or(remote.wake_timeout);
        remote.connect_timeout = self.connect_timeout.unwrap_or(remote.connect_timeout);
        remote.idle_timeout = self.idle_timeout.unwrap_or(remote.idle_timeout);
        remote.retries = self.retries.unwrap_or(remote.retries);
        options
    }
}
