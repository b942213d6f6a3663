//! The place of one instance, which is filled again whenever that fails.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::process::Process;
use super::{Life, artifacts, environment};
use crate::records::Variant;
use crate::{Cloud, locked};

const PING_TIMEOUT: Duration = Duration::from_secs(2);
const PING_PERIOD: Duration = Duration::from_secs(2);
const FAILED_PINGS: u32 = 3;
const HINT_AFTER: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct Slot {
    state: watch::Receiver<State>,
    /// Each open request holds a clone.
    in_use: Arc<()>,
    _stop: DropGuard,
}

#[derive(Clone)]
enum State {
    Starting,
    Up(Up),
    /// It is tried again meanwhile.
    Failed(String),
}

#[derive(Clone, Copy)]
pub(crate) struct Up {
    port: u16,
    pub process_group: i32,
}

/// Keeps an instance running for one request.
pub(crate) struct Lease {
    pub port: u16,
    _slot: Arc<Slot>,
    _in_use: Arc<()>,
}

impl Slot {
    pub(super) fn start(cloud: &Arc<Cloud>, life: &Life, variant: &Variant) -> Arc<Self> {
        let ((news, state), stop) = (watch::channel(State::Starting), life.stop.child_token());
        let keeper = Keeper {
            cloud: Arc::clone(cloud),
            endpoint: life.endpoint.clone(),
            variant: variant.clone(),
            news,
            stop: stop.clone(),
        };
        life.keepers.spawn(keeper.run());
        Arc::new(Self { state, in_use: Arc::default(), _stop: stop.drop_guard() })
    }

    pub(super) fn up(&self) -> Option<Up> {
        if let State::Up(up) = *self.state.borrow() { Some(up) } else { None }
    }

    pub(super) fn failure(&self) -> Option<String> {
        if let State::Failed(reason) = &*self.state.borrow() { Some(reason.clone()) } else { None }
    }

    pub(super) fn open_requests(&self) -> usize {
        Arc::strong_count(&self.in_use) - 1
    }

    pub(super) fn lease(self: &Arc<Self>, Up { port, .. }: Up) -> Lease {
        Lease { port, _slot: Arc::clone(self), _in_use: Arc::clone(&self.in_use) }
    }

    pub(super) async fn until_ready(&self) -> Result<(), String> {
        match self.state.clone().wait_for(|state| !matches!(state, State::Starting)).await.as_deref() {
            Ok(State::Failed(reason)) => Err(reason.clone()),
            Ok(_) => Ok(()),
            Err(_) => Err("The instance was stopped.".to_owned()),
        }
    }
}

struct Keeper {
    cloud: Arc<Cloud>,
    endpoint: String,
    variant: Variant,
    news: watch::Sender<State>,
    stop: CancellationToken,
}

impl Keeper {
    async fn run(self) {
        let mut pause = Duration::ZERO;
        while self.stop.run_until_cancelled(sleep(pause)).await.is_some() {
            let began = Instant::now();
            match self.host_one().await {
                Some(Ok(how)) => {
                    (self.cloud.options.note)(&format!("An instance of `{}` {how}; replacing it", self.endpoint))
                }
                Some(Err(reason)) => {
                    (self.cloud.options.note)(&format!("An instance of `{}` did not start: {reason}", self.endpoint));
                    _ = self.news.send(State::Failed(reason));
                }
                None => {}
            }
            let is_crash_loop = began.elapsed() < LONGEST_PAUSE;
            pause = if is_crash_loop {
                (2 * pause).clamp(Duration::from_millis(200), LONGEST_PAUSE)
            } else {
                Duration::ZERO
            };
        }
    }

    /// As `live`, and then clears away. `None` if it was stopped.
    async fn host_one(&self) -> Option<Result<String, String>> {
        let id = format!("i-{:017x}", fastrand::u64(..));
        let (folder, mut process) = (self.cloud.options.state.join("instances").join(&id), None);
        let port = match self.cloud.hosted.claim_port() {
            Ok(port) => port,
            Err(error) => return Some(Err(format!("There is no free port: {error}."))),
        };
        let lived = self.stop.run_until_cancelled(self.live(&id, &folder, port, &mut process)).await;
        if let Some(process) = process {
            // Its log is whole before anyone learns that it has failed.
            if lived.is_some() { process.kill().await } else { process.stop().await }
        }
        _ = tokio::fs::remove_dir_all(folder).await;
        locked(&self.cloud.hosted.ports).remove(&port);
        lived
    }

    /// Says how an instance that was in service ended, or why it never was.
    async fn live(&self, id: &str, folder: &Path, port: u16, process: &mut Option<Process>) -> Result<String, String> {
        let Variant { name, container, download_seconds, startup_seconds, .. } = &self.variant;
        let cannot_start = |error| format!("CannotStartContainerError for production variant {name}: {error}.");
        // The SageMaker SDK waits for the log to exist, even after a download has failed.
        let mut log = self.cloud.logs.begin(&self.endpoint, name, id, self.cloud.options.note).map_err(cannot_start)?;
        let download =
            timeout(Duration::from_secs(*download_seconds), artifacts::fetch(&self.cloud, container, folder));
        let downloaded =
            download.await.unwrap_or_else(|_| Err(format!("it took more than {download_seconds} seconds")));
        downloaded.map_err(|why| format!("Failed to download model data for production variant {name}: {why}."))?;

        let (command, ignored) = environment::command(&self.cloud.options, container, folder, port);
        for variable in ignored {
            log.add(&format!(
                "tailrace local ignores the model's {variable}, which could choose a program, a path or an address"
            ));
        }
        let started = Process::start(command, log).map_err(cannot_start)?;
        let (up, process) = (Up { port, process_group: started.group() }, process.insert(started));

        let healthy = timeout(Duration::from_secs(*startup_seconds), self.until_healthy(port));
        let why_not = tokio::select! {
            healthy = healthy => healthy.err().map(|_| format!("was not healthy within {startup_seconds} seconds")),
            how = process.ended() => Some(how),
        };
        if let Some(how) = why_not {
            let what = match environment::own_command(&self.cloud.options, container) {
                Some(_) => "Its command, which must listen on $SAGEMAKER_BIND_TO_PORT,".to_owned(),
                None => format!("No --container names {}, so it was `tailrace serve`, which", container.image),
            };
            return Err(format!(
                "The primary container for production variant {name} did not pass the ping health check. {what} {how}"
            ));
        }
        _ = self.news.send(State::Up(up));
        let how = tokio::select! {
            () = self.until_unhealthy(port) => format!("failed {FAILED_PINGS} pings"),
            how = process.ended() => how,
        };
        _ = self.news.send(State::Starting);
        Ok(how)
    }

    async fn ping(&self, port: u16) -> bool {
        let ping = self.cloud.http.get(format!("http://127.0.0.1:{port}/ping")).timeout(PING_TIMEOUT);
        ping.send().await.is_ok_and(|reply| reply.status() == 200)
    }

    async fn until_healthy(&self, port: u16) {
        let (began, mut hint) = (Instant::now(), Some(self.cloud.options.note));
        while !self.ping(port).await {
            if let Some(note) = hint.take_if(|_| began.elapsed() > HINT_AFTER) {
                note(&format!(
                    "Still waiting for `{}` to answer GET /ping on port {port}, its $SAGEMAKER_BIND_TO_PORT",
                    self.endpoint
                ));
            }
            sleep((began.elapsed() / 10).clamp(Duration::from_millis(20), PING_PERIOD)).await;
        }
    }

    async fn until_unhealthy(&self, port: u16) {
        let mut failures = 0;
        while failures < FAILED_PINGS {
            sleep(PING_PERIOD).await;
            failures = if self.ping(port).await { 0 } else { failures + 1 };
        }
    }
}
