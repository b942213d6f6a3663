//! Makes what runs follow what is recorded.
//!
//! A request holds its instance's slot, and an instance stops when its slot is dropped. So an update only swaps
//! one fleet for another, and drops no request.

mod artifacts;
mod environment;
mod fleet;
mod process;
mod slot;
mod usage;
mod variables;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use fleet::{Fleet, Pool};
pub(crate) use slot::Lease;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub(crate) use usage::watch_usage;

use crate::protocol::Fault;
use crate::records::{Endpoint, Layout, Status};
use crate::{Cloud, locked, now};

#[derive(Default)]
pub(crate) struct Hosted {
    /// By name as it was created, which an invocation must match in case too.
    endpoints: Mutex<HashMap<String, Running>>,
    /// An instance binds its port only when it is ready to, and until then the system might give it out again.
    ports: Mutex<HashSet<u16>>,
    stop: CancellationToken,
}

/// The fleet is the one that gets the requests.
type Running = (Life, Option<Arc<Fleet>>);

/// Of all the instances that an endpoint has, or has had.
#[derive(Clone)]
struct Life {
    endpoint: String,
    stop: CancellationToken,
    keepers: TaskTracker,
}

impl Life {
    async fn end(&self) {
        self.stop.cancel();
        self.keepers.close();
        self.keepers.wait().await;
    }
}

impl Hosted {
    pub fn fleet(&self, endpoint: &str) -> Option<Arc<Fleet>> {
        locked(&self.endpoints).get(endpoint)?.1.clone()
    }

    fn claim_port(&self) -> io::Result<u16> {
        loop {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
            if locked(&self.ports).insert(port) {
                return Ok(port);
            }
        }
    }

    fn life(&self, endpoint: &str) -> Life {
        let new = || Life { endpoint: endpoint.to_owned(), stop: self.stop.child_token(), keepers: TaskTracker::new() };
        locked(&self.endpoints).entry(endpoint.to_owned()).or_insert_with(|| (new(), None)).0.clone()
    }

    fn set_fleet(&self, life: &Life, fleet: Option<Fleet>) {
        locked(&self.endpoints).insert(life.endpoint.clone(), (life.clone(), fleet.map(Arc::new)));
    }

    pub async fn stop_all(&self) {
        self.stop.cancel();
        let lives = Vec::from_iter(locked(&self.endpoints).values().map(|(life, _)| life.clone()));
        futures_util::future::join_all(lives.iter().map(Life::end)).await;
    }
}

impl Cloud {
    /// After a start. An endpoint that was in service still is, and its requests wait for an instance.
    pub(crate) fn resume(self: &Arc<Self>) {
        let records = self.records.read().endpoints.clone();
        for record in records.into_values() {
            if [Status::InService, Status::Updating].contains(&record.body.status) {
                let life = self.hosted.life(&record.name);
                self.hosted.set_fleet(&life, Some(Fleet::start(self, &life, &record.body.current, None)));
            }
            self.follow(&record.name);
        }
    }

    /// Does what the endpoint's status asks for. No call changes that status meanwhile.
    pub(crate) fn follow(self: &Arc<Self>, name: &str) {
        let Some(record) = self.records.read().endpoints.get(&name.to_lowercase()).cloned() else { return };
        let (cloud, life) = (Arc::clone(self), self.hosted.life(&record.name));
        tokio::spawn(async move {
            match record.body {
                Endpoint { status: Status::Creating, current, .. } => cloud.roll_out(&life, current, None).await,
                Endpoint { next: Some(next), current, .. } => {
                    // Only the weights or the counts change, so the instances stay.
                    let kept = cloud.hosted.fleet(&life.endpoint).filter(|_| next.config == current.config);
                    cloud.roll_out(&life, next, kept).await;
                }
                Endpoint { status: Status::Deleting, .. } => cloud.take_down(&life).await,
                _ => {}
            }
        });
    }

    async fn roll_out(self: &Arc<Self>, life: &Life, layout: Layout, kept: Option<Arc<Fleet>>) {
        let fleet = Fleet::start(self, life, &layout, kept.as_deref());
        drop(kept);
        let failure = fleet.until_ready().await.err();
        // It is no failure of the endpoint's, and the next start takes it up again.
        if life.stop.is_cancelled() {
            return;
        }
        match &failure {
            None => self.hosted.set_fleet(life, Some(fleet)),
            Some(_) => drop(fleet),
        }
        let settled = |endpoint: Endpoint| {
            let status = if failure.is_some() && endpoint.next.is_none() { Status::Failed } else { Status::InService };
            let current = if failure.is_some() { endpoint.current } else { layout.clone() };
            Some(Endpoint { status, failure_reason: failure.clone(), current, next: None })
        };
        self.settle(life, settled).await;
    }

    async fn take_down(&self, life: &Life) {
        self.hosted.set_fleet(life, None);
        life.end().await;
        locked(&self.hosted.endpoints).remove(&life.endpoint);
        self.settle(life, |_| None).await;
    }

    /// No call can move the endpoint on until this is recorded, so it waits out a full disk.
    async fn settle(&self, Life { endpoint: name, .. }: &Life, settled: impl Fn(Endpoint) -> Option<Endpoint>) {
        let mut has_told = false;
        while !self.hosted.stop.is_cancelled() {
            match self.record_status(name, &settled) {
                Ok(news) => return (self.options.note)(&format!("`{name}` is {news}")),
                Err(_) if std::mem::replace(&mut has_told, true) => {}
                Err(fault) => (self.options.note)(&format!("`{name}` must wait: {}", fault.message)),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn record_status(&self, name: &str, settled: impl Fn(Endpoint) -> Option<Endpoint>) -> Result<String, Fault> {
        self.records.change(|records| {
            let Some(mut record) = records.endpoints.remove(&name.to_lowercase()) else { return Ok(String::new()) };
            let Some(body) = settled(record.body) else { return Ok("deleted".to_owned()) };
            let news = format!(
                "{:?}{}",
                body.status,
                body.failure_reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default()
            );
            (record.body, record.modified) = (body, now());
            records.endpoints.insert(name.to_lowercase(), record);
            Ok(news)
        })
    }
}
