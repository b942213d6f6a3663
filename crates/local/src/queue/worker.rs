//! Gives waiting requests to instances that have room, and puts their replies in S3.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use tailrace_aws::root_cause;

use super::{Payload, Request, Waiting};
use crate::autoscaling::{self, InFlight, Scalable};
use crate::hosting::{Lease, Owner, Wish};
use crate::metrics::Dimensions;
use crate::objects::MAX_OBJECT_BYTES;
use crate::protocol::read_body;
use crate::{Cloud, locked, now};

/// While requests wait, for an instance that has come into service meanwhile.
const LOOKING_PERIOD: Duration = Duration::from_millis(50);
/// A container that crashes closes its connections before its port. Until then, it would take the next request with it.
const DYING_TIME: Duration = Duration::from_millis(500);

/// An instance that has taken a request.
struct Taker {
    lease: Lease,
    dimensions: Dimensions,
    _in_flight: InFlight,
}

/// Never returns.
pub(crate) async fn dispatch(cloud: &Arc<Cloud>) {
    loop {
        let waiting = Vec::from_iter(
            locked(&cloud.queue.waiting).iter().filter(|(_, it)| !it.is_empty()).map(|(name, _)| name.clone()),
        );
        for endpoint in &waiting {
            while let Some((request, taker)) = next(cloud, endpoint) {
                let (cloud, endpoint) = (Arc::clone(cloud), endpoint.clone());
                tokio::spawn(async move {
                    if !complete(&cloud, &request.path, taker).await {
                        tokio::time::sleep(LOOKING_PERIOD).await;
                        locked(&cloud.queue.waiting).entry(endpoint).or_default().push_front(request);
                    }
                    cloud.queue.news.notify_one();
                });
            }
        }
        let pause = if waiting.is_empty() { Duration::MAX } else { LOOKING_PERIOD };
        _ = tokio::time::timeout(pause, cloud.queue.news.notified()).await;
    }
}

/// The oldest request if it can be ended now: by an instance, or without one because it has expired.
fn next(cloud: &Arc<Cloud>, endpoint: &str) -> Option<(Waiting, Option<Taker>)> {
    let has_expired = locked(&cloud.queue.waiting).get(endpoint)?.front()?.expires < now();
    let taker = if has_expired { None } else { Some(taker(cloud, endpoint)?) };
    Some((locked(&cloud.queue.waiting).get_mut(endpoint)?.pop_front()?, taker))
}

fn taker(cloud: &Arc<Cloud>, endpoint: &str) -> Option<Taker> {
    let concurrency =
        cloud.records.read().endpoints.get(&endpoint.to_lowercase())?.body.current.queue.as_ref()?.concurrency;
    let fleet = cloud.hosted.fleet(&Owner::Endpoint(endpoint.to_owned()))?;
    let pool = fleet.pool_by_weight()?;
    let scalable = Scalable::Variant { endpoint: endpoint.to_owned(), variant: pool.variant.name.clone() };
    if pool.is_empty() {
        autoscaling::wake(cloud, scalable);
        return None;
    }
    let lease = pool.lease(&Wish::LEAST_BUSY).ok()?.filter(|lease| lease.open_requests() <= concurrency)?;
    let dimensions = Dimensions::of_variant(endpoint, &pool.variant.name);
    Some(Taker { lease, dimensions, _in_flight: cloud.demand.begin(scalable) })
}

/// Says whether it is over. It is not if its instance was gone before it was reached.
async fn complete(cloud: &Cloud, path: &Path, taker: Option<Taker>) -> bool {
    // The file is gone if its endpoint has been deleted.
    let Some(request) = tokio::fs::read(path).await.ok().and_then(|it| serde_json::from_slice::<Request>(&it).ok())
    else {
        return true;
    };
    let mut outcome = match &taker {
        Some(taker) => match invoke(cloud, &request, taker).await.transpose() {
            Some(outcome) => outcome,
            None => return false,
        },
        None => Err("The request expired in the queue.".to_owned()),
    };
    if let Ok(reply) = &outcome
        && let Err(error) = cloud.write_object(&request.output, reply.clone()).await
    {
        outcome = Err(format!("The reply cannot be stored at {}: {error}.", request.output));
    }
    if let Err(reason) = outcome {
        // It is no failure of the request's, and the next start takes it up again.
        if cloud.hosted.is_stopping() {
            return true;
        }
        let stored = async { cloud.write_object(request.failure.as_ref()?, reason.clone().into()).await.ok() };
        if stored.await.is_none() {
            let start = String::from_iter(reason.chars().filter(|c| !c.is_control()).take(500));
            (cloud.options.note)(&format!("The asynchronous request for {} has failed: {start}", request.output));
        }
    }
    _ = tokio::fs::remove_file(path).await;
    true
}

/// `None` if the instance took no connection.
async fn invoke(cloud: &Cloud, request: &Request, taker: &Taker) -> Result<Option<Bytes>, String> {
    let body = match &request.payload {
        Payload::Base64(text) => BASE64_STANDARD.decode(text).map_err(|error| error.to_string())?.into(),
        Payload::InS3(location) => {
            cloud.read_object(location).await.map_err(|why| format!("Cannot read {location}: {why}."))?
        }
    };
    let call = cloud.http.post(format!("http://127.0.0.1:{}/invocations", taker.lease.port));
    let call = request.headers.iter().fold(call, |call, (name, value)| call.header(name, value));
    let (began, limit) = (Instant::now(), Duration::from_secs(request.timeout_seconds));
    let sent = call.timeout(limit).header("content-length", body.len()).body(body).send().await;
    let reply = match sent {
        Ok(reply) => reply,
        Err(error) if error.is_connect() => return Ok(None),
        Err(error) => {
            tokio::time::sleep(DYING_TIME).await;
            return Err(format!("The container gave no response: {}.", root_cause(&error)));
        }
    };
    let status = reply.status();
    let bytes = read_body(Body::from_stream(reply.bytes_stream()), MAX_OBJECT_BYTES as usize).await;
    let values = [
        ("Invocations", 1.0),
        ("Invocation4XXErrors", f64::from(status.is_client_error())),
        ("Invocation5XXErrors", f64::from(status.is_server_error())),
        ("ModelLatency", began.elapsed().as_micros() as f64),
    ];
    cloud.metrics.record(&taker.dimensions, values);
    match bytes {
        Some(bytes) if status.is_success() => Ok(Some(bytes.into())),
        Some(bytes) => Err(format!("The container answered {}: {}", status.as_u16(), String::from_utf8_lossy(&bytes))),
        None => {
            tokio::time::sleep(DYING_TIME).await;
            Err("The response broke off, took too long, or is over the limit of 1 GiB.".to_owned())
        }
    }
}
