//! `tailrace serve`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, future};

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use serde_json::json;
use tailrace::{ModelInfo, Options};
use tailrace_server::Server;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::model_args::ModelArgs;
use super::{note, size};

const CONTAINER_MODEL: &str = "/opt/ml/model";
const DEFAULT_PORT: u16 = 8080;
/// SageMaker kills a container 30 s after it asks it to stop.
const GRACE: Duration = Duration::from_secs(25);
/// The context that the chat in the line to try may need, with a template's own system prompt.
const CHAT_ROOM: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, a folder, a .gguf or .tar.gz file, or s3://bucket/prefix. Without one this is a SageMaker container: it serves
    /// TAILRACE_MODEL, /opt/ml/model or HF_MODEL_ID on all interfaces
    model: Option<String>,

    /// Address to listen on [default: 127.0.0.1]
    #[arg(long, env = "TAILRACE_HOST")]
    host: Option<String>,

    /// Port to listen on; 0 takes a free one [default: 8080]
    #[arg(long, env = "TAILRACE_PORT")]
    port: Option<u16>,

    /// The model's and the endpoint's name [default: any name is accepted]
    #[arg(long, env = "TAILRACE_NAME")]
    name: Option<String>,

    /// Largest request body
    #[arg(long, env = "TAILRACE_MAX_BODY", value_name = "SIZE", value_parser = size::parse, default_value = "6MiB")]
    max_body: usize,

    #[command(flatten)]
    model_args: ModelArgs,
}

/// The flags, with the container's conventions applied.
struct Plan {
    model: String,
    host: String,
    port: u16,
    options: Options,
    server: tailrace_server::Options,
}

impl Plan {
    fn resolve(args: Args) -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let mut options = Options::from(args.model_args);
        let (model, host, port) = match args.model {
            Some(model) => (model, Ipv4Addr::LOCALHOST, DEFAULT_PORT),
            None => {
                let is_model =
                    |path: PathBuf| path.ends_with("config.json") || path.extension().is_some_and(|end| end == "gguf");
                let mut files = Path::new(CONTAINER_MODEL).read_dir().into_iter().flatten().flatten();
                let mounted = files.any(|file| is_model(file.path())).then(|| CONTAINER_MODEL.to_owned());
                let Some(model) = variable("TAILRACE_MODEL").or(mounted).or_else(|| variable("HF_MODEL_ID")) else {
                    bail!(
                        "name a model, as in `tailrace serve HuggingFaceTB/SmolLM2-360M-Instruct`; {CONTAINER_MODEL} has none and HF_MODEL_ID is not set"
                    );
                };
                options.revision = options.revision.or_else(|| variable("HF_MODEL_REVISION"));
                let port = variable("SAGEMAKER_BIND_TO_PORT").map_or(Ok(DEFAULT_PORT), |port| port.trim().parse());
                (model, Ipv4Addr::UNSPECIFIED, port.context("SAGEMAKER_BIND_TO_PORT is not a port")?)
            }
        };
        Ok(Self {
            model,
            host: args.host.unwrap_or_else(|| host.to_string()),
            port: args.port.unwrap_or(port),
            options,
            server: tailrace_server::Options { name: args.name, max_body_bytes: args.max_body },
        })
    }
}

pub fn main(args: Args) -> Result<()> {
    let plan = Plan::resolve(args)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(plan));
    // A load that is still under way is not worth waiting for.
    runtime.shutdown_background();
    result
}

/// Listens first and loads second, so that health checks get an answer, and a busy port is known at once.
async fn serve(Plan { model, host, port, options, server }: Plan) -> Result<()> {
    let listener = TcpListener::bind((host.as_str(), port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))?;
    let (address, name) = (listener.local_addr()?, server.name.clone());
    let server = Server::new(server);

    // A container's first process has no default action for either signal.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move { _ = terminate.recv().await }.shared();
    let load = async {
        let began = Instant::now();
        let model = tokio::task::spawn_blocking(move || tailrace::open(&model, &options)).await??;
        server.set_model(model.clone());
        announce(model.model(), name.as_deref(), address, began.elapsed());
        future::pending().await
    };
    tokio::select! {
        failure = load => failure,
        _ = interrupt.recv() => Ok(()),
        served = server.serve(listener, stop.clone()) => Ok(served?),
        () = stop.then(|()| tokio::time::sleep(GRACE)) => Ok(()),
    }
}

fn announce(model: &ModelInfo, name: Option<&str>, address: SocketAddr, took: Duration) {
    let ModelInfo { id, context, device, .. } = model;
    let mut reachable = address;
    if address.ip().is_unspecified() {
        reachable.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let (route, body) = match model.has_chat_template && *context >= CHAT_ROOM {
        _ if model.is_classifier => ("invocations", json!({"inputs": "What a lovely day!"})),
        true => ("v1/chat/completions", json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})),
        false => ("v1/completions", json!({"prompt": "Hello"})),
    };
    note(format_args!("Loaded {id} in {:.1} s ({device}; context of {context} tokens)", took.as_secs_f64()));
    note(format_args!("Serving {}on http://{address}", name.map(|name| format!("`{name}` ")).unwrap_or_default()));
    note(format_args!("Try: curl http://{reachable}/{route} -H 'Content-Type: application/json' -d '{body}'"));
}
