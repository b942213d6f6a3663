//! SageMaker on one port of this machine, with as much of S3, STS, IAM, CloudWatch and autoscaling as its users call.
//!
//! An instance is a real process, and is reached only through the container contract.

mod autoscaling;
mod control;
mod front;
mod headers;
mod hosting;
mod identity;
mod input;
mod logs;
mod metrics;
mod objects;
mod protocol;
mod queue;
mod records;
mod runtime;
mod s3;
mod transform;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::serve::ListenerExt;
use tailrace_aws::{Aws, install_tls};
use tempfile::{NamedTempFile, TempPath};
use tokio::net::TcpListener;

/// Tells `tailrace serve` which folder stands for `/opt/ml/model`, and that its settings may name no other.
pub const MODEL_FOLDER_VARIABLE: &str = "TAILRACE_LOCAL_MODEL_FOLDER";
/// For instances to end by themselves, when all stops.
const LAST_GRACE: Duration = Duration::from_secs(5);

pub struct Options {
    pub state: PathBuf,
    /// Where instances reach this server.
    pub url: String,
    /// A request must then name a loopback host too.
    pub is_on_loopback: bool,
    /// The program whose `serve` runs for any image that `containers` lacks.
    pub tailrace: PathBuf,
    /// Images, and their shell commands.
    pub containers: Vec<(String, String)>,
    pub s3: S3,
    pub max_body_bytes: usize,
    /// For so long the load must stay low before autoscaling removes instances.
    pub scale_in_after: Duration,
    pub note: fn(&str),
}

/// Where artifacts come from.
#[derive(Clone, Debug, PartialEq)]
pub enum S3 {
    Own,
    Aws,
    At(String),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Start(String),
}

impl Error {
    fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

pub struct Local(Arc<Cloud>);

/// What all the services share.
struct Cloud {
    options: Options,
    records: records::Store,
    buckets: Arc<s3::Store>,
    /// For another S3.
    aws: Option<Arc<Aws>>,
    hosted: hosting::Hosted,
    demand: autoscaling::Demand,
    queue: queue::Queue,
    logs: logs::Store,
    metrics: metrics::Store,
    /// For instances.
    http: reqwest::Client,
    _lock: File,
}

impl Local {
    /// Takes up the endpoints of the state folder where they were left.
    pub async fn open(mut options: Options) -> Result<Self, Error> {
        let lock = claim(&options.state)?;
        options.state = fs::canonicalize(&options.state).map_err(Error::io(&options.state))?;
        let state = &options.state;
        let records = records::Store::open(state.join(records::FILE))?;
        for scratch in ["instances", "incoming"].map(|name| state.join(name)) {
            _ = fs::remove_dir_all(&scratch);
            fs::create_dir_all(&scratch).map_err(Error::io(&scratch))?;
        }
        let aws = match options.s3 {
            S3::Own => None,
            _ => Some(Aws::from_env().await.map_err(|error| Error::Start(error.to_string()))?.into()),
        };
        install_tls();
        // A connection that is kept might be closed by the container just as it is used.
        let http =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
        let cloud = Arc::new(Cloud {
            records,
            buckets: s3::Store::open(state).map_err(Error::io(state))?.into(),
            aws,
            hosted: hosting::Hosted::default(),
            demand: autoscaling::Demand::default(),
            queue: queue::Queue::open(state.join("queue")).map_err(Error::io(state))?,
            logs: logs::Store::new(state.join("logs")),
            metrics: metrics::Store::open(state.join("metrics.jsonl")).map_err(Error::io(state))?,
            http: http.build().map_err(|error| Error::Start(format!("cannot set up HTTP: {error}")))?,
            options,
            _lock: lock,
        });
        cloud.resume();
        transform::resume(&cloud);
        Ok(Self(cloud))
    }

    /// Serves until `shutdown`, and then stops the instances.
    pub async fn serve(self, listener: TcpListener, shutdown: impl Future<Output = ()>) -> io::Result<()> {
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        let router = Router::new().fallback(front::answer).with_state(Arc::clone(&self.0));
        tokio::select! {
            served = axum::serve(listener, router) => served?,
            () = hosting::watch_usage(&self.0) => {}
            () = autoscaling::track_targets(&self.0) => {}
            () = queue::dispatch(&self.0) => {}
            () = shutdown => {}
        }
        _ = tokio::time::timeout(LAST_GRACE, self.0.hosted.stop_all()).await;
        self.0.metrics.flush()
    }
}

/// Makes the folder, and keeps a second server out. One that holds other things is refused, since parts of it are emptied.
fn claim(state: &Path) -> Result<File, Error> {
    // A model's variables may be secret.
    let folder = fs::DirBuilder::new().recursive(true).mode(0o700).create(state).and_then(|()| File::open(state));
    let (folder, shown) = (folder.map_err(Error::io(state))?, state.display());
    if let Err(TryLockError::WouldBlock) = folder.try_lock() {
        return Err(Error::Start(format!(
            "another `tailrace local` is using {shown}; stop it, or give another --state"
        )));
    }
    let is_foreign = |name: &str| !state.join(records::FILE).exists() && state.join(name).exists();
    match ["instances", "incoming", "uploads", "queue", "logs", "metrics.jsonl"]
        .into_iter()
        .find(|name| is_foreign(name))
    {
        Some(name) => Err(Error::Start(format!("{shown} has `{name}` and no {}; give another --state", records::FILE))),
        None => Ok(folder),
    }
}

/// Seconds since 1970, to the millisecond.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each file has one writer, so its partial copy has a fixed name, and the next write replaces what a kill has left.
fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let name = path.with_added_extension("partial");
    let mut partial = NamedTempFile::from_parts(File::create(&name)?, TempPath::try_from_path(name)?);
    partial.write_all(bytes)?;
    partial.as_file().sync_all()?;
    partial.persist(path)?;
    Ok(())
}

async fn blocking<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(io::Error::from(error).into()))
}
