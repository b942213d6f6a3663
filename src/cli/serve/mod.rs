//! `tailrace serve`.

mod batch_args;
mod guard_args;
mod key_args;
mod log_args;
mod telemetry;

use std::env;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use serde_json::json;
use tailrace::Options;
use tailrace_open::flags::model_args::ModelArgs;
use tailrace_open::flags::remote_args::RemoteArgs;
use tailrace_open::flags::targets::Target;
use tailrace_server::{Served, Server};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::batch_args::BatchArgs;
use self::guard_args::GuardArgs;
use self::key_args::KeyArgs;
use self::log_args::LogArgs;
use self::telemetry::Telemetry;
use super::{block_on, container, loading, note};

const DEFAULT_PORT: u16 = 8080;
/// The context that the chat in the line to try may need, with a template's own system prompt.
const CHAT_ROOM: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a folder, a .gguf, .tar.gz or .mar file, s3://bucket/prefix, http(s)://..., sagemaker://endpoint or
    /// bedrock://model, each with NAME= before it if you like. Without one it serves TAILRACE_MODEL, /opt/ml/model or HF_MODEL_ID, as a
    /// SageMaker container does
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,

    /// Address to listen on [default: 127.0.0.1; in a container and without a TARGET, 0.0.0.0]
    #[arg(long, env = "TAILRACE_HOST")]
    host: Option<String>,

    /// Port to listen on; 0 takes a free one [default: 8080]
    #[arg(long, env = "TAILRACE_PORT")]
    port: Option<u16>,

    /// The model's and the endpoint's name, once for each TARGET [default: a lone model accepts any name]
    #[arg(long, env = "TAILRACE_NAME")]
    name: Vec<String>,

    #[command(flatten)]
    key_args: KeyArgs,

    #[command(flatten)]
    guard_args: GuardArgs,

    #[command(flatten)]
    log_args: LogArgs,

    #[command(flatten)]
    batch_args: BatchArgs,

    #[command(flatten)]
    model_args: ModelArgs,

    #[command(flatten)]
    remote_args: RemoteArgs,
}

/// The flags, with the container's conventions applied.
struct ServeSettings {
    /// It runs in a container, which names its model.
    is_container: bool,
    targets: Vec<(Target, Options)>,
    host: String,
    port: u16,
    server: tailrace_server::Options,
    key_args: KeyArgs,
    batch_args: BatchArgs,
}

impl ServeSettings {
    /// It also starts the log.
    fn resolve(args: Args) -> Result<Self> {
        let is_container = args.targets.is_empty() && container::is_inside_one();
        let host = if is_container { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
        let port = match env::var("SAGEMAKER_BIND_TO_PORT") {
            Ok(port) if is_container && !port.is_empty() => {
                port.trim().parse().context("SAGEMAKER_BIND_TO_PORT is not a port")?
            }
            _ => DEFAULT_PORT,
        };
        let targets = Target::all(args.targets, args.name)?;
        let options = Target::share_out(&targets, &args.remote_args.add_to(args.model_args.into()))?;
        let request_log = args.log_args.start()?;
        let api_keys = args.key_args.read_first()?;
        let mut server = tailrace_server::Options { request_log, api_keys, ..args.guard_args.resolve()? };
        // SageMaker loads adapters through a route that it lets no caller reach.
        if is_container && server.adapter_folders.is_empty() {
            server.adapter_folders.extend(container::sagemaker_folder());
        }
        Ok(Self {
            is_container,
            targets: targets.into_iter().zip(options).collect(),
            host: args.host.unwrap_or_else(|| host.to_string()),
            port: args.port.unwrap_or(port),
            server,
            key_args: args.key_args,
            batch_args: args.batch_args,
        })
    }
}

pub fn main(args: Args) -> Result<()> {
    tailrace_model::keep_heap_lean();
    let settings = ServeSettings::resolve(args)?;
    let _telemetry = Telemetry::start()?;
    block_on(serve(settings))
}

/// Listens first and loads second, so that health checks get an answer, and a busy port is known at once.
async fn serve(settings: ServeSettings) -> Result<()> {
    let ServeSettings { is_container, targets, host, port, mut server, key_args, batch_args } = settings;
    let named_batches = batch_args.open_named()?;
    if let Some(keys) = &server.api_keys {
        key_args.reload_at_hangup(keys.clone())?;
    }
    // A machine's own name often leads to loopback.
    server.allowed_hosts.push(host.clone());
    let listener = listen(&host, port).await?;
    let (address, has_key, server) = (listener.local_addr()?, server.api_keys.is_some(), Server::new(server));
    let is_open_to_all = !has_key && !address.ip().to_canonical().is_loopback();
    // SageMaker checks callers itself, and passes no key on.
    if is_open_to_all && !is_container {
        note(format_args!("warning: anyone who can reach {address} can use this server; give it an --api-key"));
    }

    // A container's first process has no default action for either signal.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let load = async {
        let open_all = move || {
            targets.into_iter().map(|(target, options)| loading::open(target, &options)).collect::<Result<Vec<_>>>()
        };
        let models = tokio::task::spawn_blocking(open_all).await??;
        let announcement = announcement(&models, address, has_key);
        // Strangers are neither to fill the disk nor to read each other's files.
        if let Some(batches) = named_batches.or_else(|| batch_args.of_models(&models).filter(|_| !is_open_to_all)) {
            server.start_batches(batches);
        }
        server.set_models(models)?;
        note(announcement);
        Err(server.failure().await.into())
    };
    let outcome = tokio::select! {
        failure = load => failure,
        _ = interrupt.recv() => Ok(()),
        served = server.serve(listener, terminate.recv().map(drop)) => Ok(served?),
    };
    server.cut_connections().await;
    outcome
}

pub async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let listener = TcpListener::bind((host, port)).await;
    listener.with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))
}

/// From this machine.
pub fn reachable(listening: SocketAddr) -> SocketAddr {
    if listening.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listening.port()).into() } else { listening }
}

fn announcement(models: &[Served], address: SocketAddr, has_key: bool) -> String {
    let model = models[0].model.model();
    let reachable = reachable(address);
    let (route, body) = match model.has_chat_template && model.context.is_none_or(|context| context >= CHAT_ROOM) {
        _ if models[0].embeds() => ("v1/embeddings", json!({"input": "What a lovely day!"})),
        _ if model.is_reranker => {
            ("v1/rerank", json!({"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}))
        }
        _ if model.is_classifier => ("invocations", json!({"inputs": "What a lovely day!"})),
        true => ("v1/chat/completions", json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})),
        false => ("v1/completions", json!({"prompt": "Hello"})),
    };
    let named = models.iter().filter(|served| served.is_named || served.archive.is_some() || models.len() > 1);
    let names = String::from_iter(named.map(|served| format!("`{}` ", served.name())));
    let key = if has_key { r#" -H "Authorization: Bearer $TAILRACE_API_KEY""# } else { "" };
    let can_chat = models.iter().any(Served::can_chat);
    let page = if can_chat { format!("Chat in a browser at http://{reachable}\n") } else { String::new() };
    format!(
        "Serving {names}on http://{address}\n{page}Try: curl http://{reachable}/{route}{key} -H 'Content-Type: application/json' -d '{body}'"
    )
}
