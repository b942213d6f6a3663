//! Sends a request until its reply begins: again after a passing fault, and as the endpoint turns out to need it.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use tailrace_aws::root_cause;
use tailrace_core::{Error, ErrorKind};
use tailrace_wire::{Dialect, Outgoing};

use crate::answer::{self, Reply};
use crate::sagemaker::{Endpoint, Queued, Waking};
use crate::target::Purpose;
use crate::{Client, refusal};

/// Jitter lengthens each pause by up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_secs(5))
    .with_jitter();

impl Client {
    /// `write` is told whether the endpoint can stream. What it wrote for the call that was answered is returned too.
    pub(crate) async fn send(
        &self,
        dialect: Dialect,
        purpose: Purpose,
        write: impl Fn(bool) -> Result<Outgoing, Error>,
    ) -> Result<(Reply, Outgoing), Error> {
        let (began, endpoint) = (Instant::now(), self.target.endpoint());
        let mut pauses = BACKOFF.with_max_times(self.options.retries as usize).build();
        let mut has_learnt = false;
        loop {
            let queue = endpoint.filter(|endpoint| endpoint.is_async());
            let outgoing = write(queue.is_none())?;
            let attempt = match queue {
                Some(endpoint) => self.enqueue(endpoint, &outgoing).await,
                None => self.exchange(self.target.request(&self.http, dialect, purpose, &outgoing).await?).await,
            };
            match attempt {
                Ok(reply) => return Ok((reply, outgoing)),
                Err(error) if !has_learnt && endpoint.is_some_and(|it| it.learn_from(&error)) => has_learnt = true,
                Err(error) if Waking::is_asleep(&error) => self.waking.wait(&self.target, began).await?,
                Err(error) if refusal::may_pass(&error) => tokio::time::sleep(pauses.next().ok_or(error)?).await,
                Err(error) => return Err(error),
            }
        }
    }

    async fn enqueue(&self, endpoint: &Endpoint, outgoing: &Outgoing) -> Result<Reply, Error> {
        let call = Queued::prepare(endpoint, &self.waking, &outgoing.body).await?;
        let reply = async {
            let request = call.request(outgoing, |url, accept| self.target.begin(&self.http, outgoing, url, accept));
            let Reply { response, secrets } = self.exchange(request.await?).await?;
            Ok(Reply { response: call.reply(response.headers(), &secrets).await?, secrets })
        };
        let reply = reply.await;
        call.clean_up().await;
        reply
    }

    async fn exchange(&self, request: reqwest::Request) -> Result<Reply, Error> {
        let secrets = self.target.secrets_of(&request);
        let (limit, origin) = (self.options.idle_timeout, request.url().origin().ascii_serialization());
        let exchange = async {
            let response = self.http.execute(request).await.map_err(|error| {
                Error::new(ErrorKind::Unavailable, format!("cannot reach {origin}: {}", root_cause(&error)))
                    .with_code("unreachable")
            })?;
            if !response.status().is_success() {
                return Err(refusal::read(response, &self.target, &secrets).await);
            }
            Ok(Reply { response, secrets })
        };
        tokio::time::timeout(limit, exchange).await.map_err(|_| answer::idle(limit))?
    }
}
