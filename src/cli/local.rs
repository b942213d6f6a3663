//! `tailrace local`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tailrace_local::{Local, Options, S3};
use tailrace_open::flags::{size, span};

use super::note;
use super::serve::{listen, reachable};
use super::signals::interruption;

#[derive(clap::Args)]
pub struct Args {
    /// Address to listen on. Nothing is authenticated
    #[arg(long, env = "TAILRACE_HOST", default_value = "127.0.0.1")]
    host: String,

    /// Port to listen on; 0 takes a free one
    #[arg(long, env = "TAILRACE_PORT", default_value = "4567")]
    port: u16,

    /// The folder for endpoints, buckets, logs and metrics [default: tailrace/local in ~/.local/state]
    #[arg(long, env = "TAILRACE_STATE", value_name = "DIR")]
    state: Option<PathBuf>,

    /// A shell command to run for an image, in place of `tailrace serve`. It must listen on $SAGEMAKER_BIND_TO_PORT,
    /// and finds its model in $SM_MODEL_DIR; may be repeated
    #[arg(long, env = "TAILRACE_CONTAINER", value_name = "IMAGE=COMMAND", value_parser = super::assignment)]
    container: Vec<(String, String)>,

    /// Fetch artifacts from another S3, with your AWS credentials: `aws`, or a URL [default: the state folder's]
    #[arg(long, env = "TAILRACE_S3", value_name = "aws|URL", value_parser = s3)]
    s3: Option<S3>,

    /// Largest body of an invocation, and of its reply
    #[arg(long, env = "TAILRACE_MAX_BODY", value_name = "SIZE", value_parser = size::parse, default_value = "6MiB")]
    max_body: usize,

    /// How long the load must stay low before autoscaling removes instances. AWS takes about 15 minutes
    #[arg(long, env = "TAILRACE_SCALE_IN_AFTER", value_name = "TIME", value_parser = span, default_value = "15m")]
    scale_in_after: Duration,
}

fn s3(text: &str) -> Result<S3, &'static str> {
    match text.trim() {
        aws if aws.eq_ignore_ascii_case("aws") => Ok(S3::Aws),
        url if url.starts_with("http://") || url.starts_with("https://") => Ok(S3::At(url.to_owned())),
        _ => Err("expected `aws`, or a URL"),
    }
}

fn default_state() -> PathBuf {
    let states = std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    states.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".local/state")).join("tailrace/local")
}

/// The SageMaker SDK names AWS's own STS whatever the variables say. Its versions 2 and 3 do so in different modules.
fn line_for_the_sdk(url: &str) -> String {
    let statements = [
        "import importlib, sagemaker",
        r#"sdk = "sagemaker.session" if hasattr(sagemaker, "Session") else "sagemaker.core.helper.session_helper""#,
        &format!(r#"importlib.import_module(sdk).sts_regional_endpoint = lambda region: "{url}""#),
    ];
    statements.join("; ")
}

pub async fn main(args: Args) -> Result<()> {
    let stop = interruption()?;
    let listener = listen(&args.host, args.port).await?;
    let (address, state) = (listener.local_addr()?, args.state.unwrap_or_else(default_state));
    let url = format!("http://{}", reachable(address));
    let options = Options {
        state: state.clone(),
        url: url.clone(),
        is_on_loopback: address.ip().is_loopback(),
        tailrace: std::env::current_exe()?,
        containers: args.container,
        s3: args.s3.unwrap_or(S3::Own),
        max_body_bytes: args.max_body,
        scale_in_after: args.scale_in_after,
        note: |line| note(line),
    };
    let local = Local::open(options).await?;
    if !address.ip().is_loopback() {
        note(format_args!("warning: whoever can reach {address} can start models here, and read and fill its buckets"));
    }
    note(format_args!(
        "SageMaker is on {url}, with its state in {}\n\
        Try: export AWS_ENDPOINT_URL={url} AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_DEFAULT_REGION=us-east-1\n\
        The SageMaker SDK also needs: {}",
        state.display(),
        line_for_the_sdk(&url)
    ));
    Ok(local.serve(listener, stop).await?)
}
