//! Takes an endpoint from whatever state it is in to serving one config.

use std::time::{Duration, Instant};

use serde_json::json;
use tailrace_aws::Aws;

use crate::call::Request;
use crate::endpoint::Endpoint;
use crate::{Error, Watcher};

/// More than the longest download, start and rollback together.
const PATIENCE: Duration = Duration::from_secs(4 * 3600);
/// A wait is long, and outlasts a network that is away for this long.
const OUTAGE: Duration = Duration::from_secs(120);
/// So many replies may still describe the endpoint as it was before a call.
const STALE_REPLIES: u32 = 40;

#[derive(Debug, PartialEq)]
enum Step {
    Create,
    Update,
    /// An endpoint that has failed cannot be updated.
    Remove,
    Wait,
    Done,
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    Nothing,
    /// Also one that an earlier run began.
    Creation,
    /// Of the endpoint as it was last modified at this time.
    Update(f64),
}

pub(crate) struct Rollout<'a> {
    name: &'a str,
    config: &'a str,
    pub change: Change,
    /// Autoscaling has chosen the count, and the config's own would undo that.
    pub keeps_instance_count: bool,
    stale_replies_left: u32,
}

impl<'a> Rollout<'a> {
    pub fn new(name: &'a str, config: &'a str) -> Self {
        Self { name, config, change: Change::Nothing, keeps_instance_count: false, stale_replies_left: 0 }
    }

    fn next(&mut self, seen: Option<&Endpoint>) -> Step {
        let is_stale = match (self.change, seen) {
            (Change::Creation, None) => true,
            (Change::Update(before), Some(seen)) => {
                seen.time("LastModifiedTime") == before && !seen.is_changing() && seen.config() != self.config
            }
            _ => false,
        };
        if is_stale && self.stale_replies_left > 0 {
            self.stale_replies_left -= 1;
            return Step::Wait;
        }
        self.stale_replies_left = 0;
        let is_untouched = self.change == Change::Nothing;
        let Some(seen) = seen else {
            return if is_untouched { Step::Create } else { Step::Failed("it was deleted meanwhile".to_owned()) };
        };
        match (seen.status(), seen.config() == self.config) {
            ("Creating", true) => {
                self.change = Change::Creation;
                Step::Wait
            }
            (_, false) if self.change == Change::Creation => {
                self.change = Change::Nothing;
                Step::Failed("another deployment has created it meanwhile".to_owned())
            }
            _ if seen.is_changing() => Step::Wait,
            ("InService", true) => Step::Done,
            ("Failed", _) if is_untouched => Step::Remove,
            (_, false) if is_untouched => Step::Update,
            _ => Step::Failed(seen.reason().to_owned()),
        }
    }

    fn began(&mut self, change: Change) {
        (self.change, self.stale_replies_left) = (change, STALE_REPLIES);
    }

    pub fn request(&self, operation: &'static str) -> Request {
        Request::sagemaker(operation, json!({"EndpointName": self.name, "EndpointConfigName": self.config}))
    }

    fn update_request(&self, Endpoint(running): &Endpoint) -> Request {
        let Request(service, operation, mut input) = self.request("UpdateEndpoint");
        if self.keeps_instance_count {
            input["RetainAllVariantProperties"] = true.into();
        }
        // Otherwise its canary or rolling policy, and the alarms that roll an update back, would not apply.
        if running["LastDeploymentConfig"].as_object().is_some_and(|policy| !policy.is_empty()) {
            input["RetainDeploymentConfig"] = true.into();
        }
        Request(service, operation, input)
    }

    /// The inner error is the reason for which SageMaker gave up.
    pub async fn run(&mut self, aws: &Aws, watcher: Watcher) -> Result<Result<(), String>, Error> {
        let mut poll = Poll::new(aws, self.name, watcher);
        loop {
            let seen = poll.next().await?;
            let (request, change) = match (self.next(seen.as_ref()), seen) {
                (Step::Done, _) => return Ok(Ok(())),
                (Step::Failed(reason), _) => return Ok(Err(reason)),
                (Step::Create, _) => (self.request("CreateEndpoint"), Change::Creation),
                (Step::Update, Some(seen)) => {
                    (self.update_request(&seen), Change::Update(seen.time("LastModifiedTime")))
                }
                (Step::Remove, Some(seen)) => {
                    (watcher.note)(&format!("Replacing the endpoint, which had failed: {}", seen.reason()));
                    (Request::sagemaker("DeleteEndpoint", json!({"EndpointName": self.name})), Change::Nothing)
                }
                _ => continue,
            };
            match request.send(aws).await {
                // An attempt whose reply was lost has done it.
                Err(error)
                    if !["already existing", "in-progress", "Could not find endpoint \""]
                        .iter()
                        .any(|words| error.says(words)) =>
                {
                    return if error.is_transient { Err(error.into()) } else { Ok(Err(error.to_string())) };
                }
                _ => self.began(change),
            }
        }
    }
}

/// Describes an endpoint again and again, more slowly as time goes by, and says when its status changes.
pub(crate) struct Poll<'a> {
    aws: &'a Aws,
    name: &'a str,
    watcher: Watcher,
    began: Option<Instant>,
    status: String,
}

impl<'a> Poll<'a> {
    pub fn new(aws: &'a Aws, name: &'a str, watcher: Watcher) -> Self {
        Self { aws, name, watcher, began: None, status: String::new() }
    }

    pub async fn next(&mut self) -> Result<Option<Endpoint>, Error> {
        let asked = Instant::now();
        let seen = loop {
            if let Some(waited) = self.began.map(|began| began.elapsed()) {
                if waited > PATIENCE {
                    return Err(Error::Failed(format!("`{}` is still {} after {PATIENCE:?}", self.name, self.status)));
                }
                tokio::time::sleep((waited / 10).clamp(Duration::from_millis(100), Duration::from_secs(15))).await;
            }
            match Endpoint::describe(self.aws, self.name).await {
                Err(Error::Aws(error)) if error.is_transient && self.began.is_some() && asked.elapsed() < OUTAGE => {}
                seen => break seen?,
            }
        };
        self.began.get_or_insert(asked);
        if let Some(seen) = seen.as_ref().filter(|seen| seen.is_changing() && seen.status() != self.status) {
            (self.watcher.note)(&format!("`{}` is {}; waiting", self.name, seen.status()));
        }
        self.status = seen.as_ref().map_or("absent", Endpoint::status).to_owned();
        Ok(seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reply is `status config time`, or `-`. Returns the steps other than waiting.
    fn steps(replies: &[&str]) -> Vec<Step> {
        let mut rollout = Rollout::new("e", "new");
        let step = |reply: &&str| {
            let words = <[&str; 3]>::try_from(Vec::from_iter(reply.split(' '))).ok();
            let seen = words.map(|[status, config, time]| {
                let time: f64 = time.parse().unwrap();
                Endpoint(json!({"EndpointStatus": status, "EndpointConfigName": config, "LastModifiedTime": time, "FailureReason": "why"}))
            });
            let step = rollout.next(seen.as_ref());
            match (&step, seen) {
                (Step::Create, _) => rollout.began(Change::Creation),
                (Step::Update, Some(seen)) => rollout.began(Change::Update(seen.time("LastModifiedTime"))),
                _ => {}
            }
            step
        };
        replies.iter().map(step).filter(|step| *step != Step::Wait).collect()
    }

    #[test]
    fn every_state_leads_to_service_or_to_a_reason() {
        use Step::*;
        let failed = || Failed("why".to_owned());
        assert_eq!(steps(&["-", "-", "Creating new 1", "InService new 2"]), [Create, Done]);
        assert_eq!(steps(&["Creating new 1", "Failed new 2"]), [failed()]);
        assert_eq!(steps(&["Failed new 1", "Deleting new 2", "-", "InService new 3"]), [Remove, Create, Done]);
        assert_eq!(steps(&["Creating old 1", "InService old 2", "InService old 2", "InService new 3"]), [Update, Done]);
        assert_eq!(
            steps(&["InService old 1", "Updating old 2", "RollingBack old 3", "InService old 4"]),
            [Update, failed()]
        );
        assert_eq!(steps(&["InService old 1", "InService old 2"]), [Update, failed()]);
        assert_eq!(steps(&["Updating old 1", "InService new 2"]), [Done]);
        assert_eq!(
            steps(&["-", "Creating other 1"])[1],
            Failed("another deployment has created it meanwhile".to_owned())
        );
        assert_eq!(steps(&["OutOfService new 1"]), [failed()]);
        assert_eq!(steps(&["-", "Creating new 1", "-"]), [Create, Failed("it was deleted meanwhile".to_owned())]);
    }
}
