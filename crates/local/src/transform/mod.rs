//! Runs a batch transform job: one container, which gets each object under a prefix, and an `.out` for each.

mod records;
mod settings;

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tailrace_aws::root_cause;

use self::settings::Batching;
pub(crate) use self::settings::Settings;
use crate::hosting::{Fleet, Lease, Owner, Wish};
use crate::input::{Input, location_of};
use crate::objects::{MAX_OBJECT_BYTES, Outcome};
use crate::protocol::read_body;
use crate::records::{Job, JobStatus, Location, Record, Records, Variant};
use crate::{Cloud, blocking, now};

/// SageMaker's limit on a failure's reason.
const REASON_CHARS: usize = 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const LOOKING_PERIOD: Duration = Duration::from_millis(20);

/// After a start, a job that was under way begins again.
pub(crate) fn resume(cloud: &Arc<Cloud>) {
    let jobs = cloud.records.read().jobs.clone();
    for job in jobs.values().filter(|job| [JobStatus::InProgress, JobStatus::Stopping].contains(&job.body.status)) {
        start(cloud, &job.name);
    }
}

pub(crate) fn interrupt(cloud: &Cloud, name: &str) {
    cloud.hosted.life_if_any(&Owner::Job(name.to_owned())).inspect(|life| life.stop.cancel());
}

pub(crate) fn start(cloud: &Arc<Cloud>, name: &str) {
    let (cloud, life) = (Arc::clone(cloud), cloud.hosted.life(Owner::Job(name.to_owned())));
    let Some(Record { name, body: job, .. }) = cloud.records.read().jobs.get(&name.to_lowercase()).cloned() else {
        return;
    };
    tokio::spawn(async move {
        let work = async {
            let fleet = Fleet::start(&cloud, &life, &[Variant::of(&name, &job.launch, 1)], None);
            run(&cloud, &fleet, &job).await
        };
        let outcome = if job.status == JobStatus::Stopping { None } else { life.stop.run_until_cancelled(work).await };
        // A stop also ends the container, and the work may fail of that before the stop itself is seen.
        let outcome = outcome.filter(|result| result.is_ok() || !life.stop.is_cancelled());
        cloud.hosted.take_down(&life).await;
        let (status, reason) = match outcome {
            None => (JobStatus::Stopped, None),
            Some(Ok(())) => (JobStatus::Completed, None),
            Some(Err(why)) => (JobStatus::Failed, Some(String::from_iter(why.to_string().chars().take(REASON_CHARS)))),
        };
        let record = |records: &mut Records| {
            if let Some(Record { body, modified, .. }) = records.jobs.get_mut(&name.to_lowercase()) {
                (body.status, body.failure_reason, *modified) = (status, reason.clone(), now());
            }
            Ok(format!("{status:?}"))
        };
        cloud.insist(&name, record).await;
    });
}

/// As on AWS, an object that fails gets no output and fails the job, and the others still get theirs.
async fn run(cloud: &Cloud, fleet: &Fleet, job: &Job) -> Outcome<()> {
    let settings = Settings::read(&Input::new(&job.request)).map_err(|fault| fault.message)?;
    let inputs = inputs(cloud, &settings).await.map_err(|why| format!("ClientError: {}: {why}", settings.input))?;
    fleet.until_ready().await?;
    let transformer = Transformer { cloud, fleet, settings: &settings };
    let batching = settings.batching(&transformer.preferences().await.unwrap_or_default());
    let mut first_failure = None;
    for (input, name) in inputs {
        let transformed = async {
            let output = transformer.transform(&input, &batching).await?;
            cloud.write_object(&settings.output.join(&format!("{name}.out")), output.into()).await
        };
        first_failure = first_failure.or(transformed.await.err().map(|why| format!("ClientError: {input}: {why}")));
    }
    first_failure.map_or(Ok(()), |reason| Err(reason.into()))
}

/// Each object, and its name below the output's prefix.
async fn inputs(cloud: &Cloud, settings: &Settings) -> Outcome<Vec<(Location, String)>> {
    let (prefix, keys) = if settings.is_manifest {
        let manifest: Vec<Value> = serde_json::from_slice(&cloud.read_object(&settings.input).await?)?;
        let prefix = manifest.first().and_then(|first| location_of(first["prefix"].as_str()?));
        let prefix = prefix.ok_or("a manifest starts with {\"prefix\": \"s3://...\"}")?;
        let keys =
            Vec::from_iter(manifest.iter().filter_map(Value::as_str).map(|name| format!("{}{name}", prefix.key)));
        (prefix, keys)
    } else {
        let objects = cloud.list_objects(&settings.input).await?;
        (
            settings.input.clone(),
            objects.into_iter().map(|object| object.key).filter(|key| !key.ends_with('/')).collect(),
        )
    };
    let folder_len = prefix.key.rfind('/').map_or(0, |slash| slash + 1);
    let named = |key: String| {
        // A prefix may name a folder without its slash.
        let name = key.strip_prefix(&format!("{}/", prefix.key)).or(key.get(folder_len..)).unwrap_or(&key).to_owned();
        (Location { bucket: prefix.bucket.clone(), key }, name)
    };
    if keys.is_empty() { Err("there is no object".into()) } else { Ok(keys.into_iter().map(named).collect()) }
}

struct Transformer<'a> {
    cloud: &'a Cloud,
    fleet: &'a Fleet,
    settings: &'a Settings,
}

impl Transformer<'_> {
    /// Waits for a container that is being replaced.
    async fn lease(&self) -> Result<Lease, String> {
        loop {
            match self.fleet.pools[0].lease(&Wish::LEAST_BUSY)? {
                Some(lease) => return Ok(lease),
                None => tokio::time::sleep(LOOKING_PERIOD).await,
            }
        }
    }

    /// A container need not have any.
    async fn preferences(&self) -> Option<Value> {
        let url = format!("http://127.0.0.1:{}/execution-parameters", self.lease().await.ok()?.port);
        let reply =
            self.cloud.http.get(url).timeout(self.settings.timeout).send().await.ok()?.error_for_status().ok()?;
        serde_json::from_slice(&read_body(Body::from_stream(reply.bytes_stream()), 64 << 10).await?).ok()
    }

    async fn transform(&self, input: &Location, batching: &Batching) -> Outcome<Vec<u8>> {
        let mut bytes = self.cloud.read_object(input).await?;
        if self.settings.is_gzip {
            bytes = blocking(move || gunzip(&bytes)).await?;
        }
        let replies = stream::iter(self.settings.split(&bytes, batching)?).map(|payload| self.answer(payload));
        Ok(replies.buffered(batching.concurrency).try_concat().await?)
    }

    async fn answer(&self, payload: Bytes) -> Result<Vec<u8>, String> {
        let mut reply = self.invoke(&payload).await;
        for _ in 0..self.settings.retries {
            if reply.is_err() {
                // A container that has crashed is known to be gone by then, and its successor is waited for.
                tokio::time::sleep(RETRY_PAUSE).await;
                reply = self.invoke(&payload).await;
            }
        }
        self.settings.assemble(&payload, reply?)
    }

    async fn invoke(&self, payload: &Bytes) -> Result<Vec<u8>, String> {
        let (lease, Settings { content_type, accept, timeout, .. }) = (self.lease().await?, self.settings);
        let mut request = self.cloud.http.post(format!("http://127.0.0.1:{}/invocations", lease.port));
        for (name, value) in [("content-type", content_type), ("accept", accept)] {
            request = value.iter().fold(request, |request, value| request.header(name, value));
        }
        let sent = request.timeout(*timeout).body(payload.clone()).send().await;
        let reply = sent.map_err(|error| format!("the container gave no response: {}", root_cause(&error)))?;
        let status = reply.status();
        match read_body(Body::from_stream(reply.bytes_stream()), MAX_OBJECT_BYTES as usize).await {
            Some(bytes) if status.is_success() => Ok(bytes),
            Some(bytes) => {
                Err(format!("the container answered {}: {}", status.as_u16(), String::from_utf8_lossy(&bytes)))
            }
            None => Err("the response broke off, or took too long".to_owned()),
        }
    }
}

fn gunzip(bytes: &[u8]) -> Outcome<Bytes> {
    let mut plain = Vec::new();
    MultiGzDecoder::new(bytes).take(MAX_OBJECT_BYTES + 1).read_to_end(&mut plain)?;
    if plain.len() as u64 > MAX_OBJECT_BYTES { Err("it unpacks to more than 1 GiB".into()) } else { Ok(plain.into()) }
}
