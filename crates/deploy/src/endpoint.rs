//! What SageMaker and CloudWatch Logs say of an endpoint.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tailrace_aws::{Aws, ENDPOINTS_NAMESPACE, Service};

use crate::{Error, items};

/// Few enough for SageMaker's limits on the rate of calls.
pub(crate) const CALLS_AT_ONCE: usize = 4;
const LOG_STREAMS: usize = 4;
const LOG_LINES: usize = 20;
const LOG_LINE_CHARS: usize = 500;

/// The reply to DescribeEndpoint.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint(pub Value);

impl Endpoint {
    pub async fn describe(aws: &Aws, name: &str) -> Result<Option<Self>, Error> {
        Ok(look_up(aws, "Endpoint", name).await?.map(Self))
    }

    pub async fn all(aws: &Aws) -> Result<Vec<Self>, Error> {
        let described = names(aws, "Endpoint", json!({})).await?;
        let described = stream::iter(&described).map(|name| Self::describe(aws, name)).buffered(CALLS_AT_ONCE);
        Ok(described.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.text("EndpointName")
    }

    pub fn status(&self) -> &str {
        self.text("EndpointStatus")
    }

    pub fn config(&self) -> &str {
        self.text("EndpointConfigName")
    }

    /// With the one that it is being updated to.
    pub fn configs(&self) -> impl Iterator<Item = &str> {
        [self.config()].into_iter().chain(self.0["PendingDeploymentSummary"]["EndpointConfigName"].as_str())
    }

    /// The config that it will have once the update under way, if there is one, has succeeded.
    pub fn latest_config(&self) -> &str {
        self.configs().last().filter(|_| self.status() == "Updating").unwrap_or(self.config())
    }

    pub fn variant_names(&self) -> Vec<&str> {
        items(&self.0["ProductionVariants"]).iter().filter_map(|variant| variant["VariantName"].as_str()).collect()
    }

    pub fn reason(&self) -> &str {
        self.0["FailureReason"].as_str().unwrap_or("SageMaker gave no reason").trim()
    }

    /// SageMaker takes no update and no deletion meanwhile.
    pub fn is_changing(&self) -> bool {
        ["Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting"].contains(&self.status())
    }

    /// In seconds since 1970, by AWS's clock.
    pub fn time(&self, key: &str) -> f64 {
        self.0[key].as_f64().unwrap_or_default()
    }
}

/// `kind` is `Model`, `EndpointConfig` or the like.
pub(crate) async fn look_up(aws: &Aws, kind: &str, name: &str) -> Result<Option<Value>, Error> {
    match aws.call(Service::SAGEMAKER, &format!("Describe{kind}"), &json!({format!("{kind}Name"): name})).await {
        Err(error) if error.says("Could not find") => Ok(None),
        described => Ok(Some(described?)),
    }
}

pub(crate) async fn names(aws: &Aws, kind: &str, mut filter: Value) -> Result<Vec<String>, Error> {
    filter["MaxResults"] = 100.into();
    let listed = aws.list(Service::SAGEMAKER, &format!("List{kind}s"), filter, &format!("{kind}s")).await?;
    Ok(listed.iter().filter_map(|item| Some(item[format!("{kind}Name")].as_str()?.to_owned())).collect())
}

pub(crate) fn variants(of: &Value) -> impl Iterator<Item = &Value> {
    items(&of["ProductionVariants"]).iter().chain(items(&of["ShadowProductionVariants"]))
}

/// Of the instances that began after `since`, the end of the fullest log: the others may have been stopped for its failure.
pub(crate) async fn last_log_lines(aws: &Aws, endpoint: &str, since: f64) -> Result<Vec<String>, tailrace_aws::Error> {
    let group = format!("{ENDPOINTS_NAMESPACE}/{endpoint}");
    let input = json!({"logGroupName": group, "orderBy": "LastEventTime", "descending": true, "limit": 50});
    let streams = aws.call(Service::LOGS, "DescribeLogStreams", &input).await?;
    let is_new = |stream: &&Value| stream["creationTime"].as_u64() >= Some((since * 1e3) as u64);
    let mut events = Value::Null;
    for stream in items(&streams["logStreams"]).iter().filter(is_new).take(LOG_STREAMS) {
        let name = &stream["logStreamName"];
        let input = json!({"logGroupName": group, "logStreamName": name, "startFromHead": false, "limit": LOG_LINES});
        let found = aws.call(Service::LOGS, "GetLogEvents", &input).await?["events"].clone();
        events = if items(&found).len() > items(&events).len() { found } else { events };
    }
    let lines = items(&events).iter().filter_map(|event| event["message"].as_str()).flat_map(str::lines);
    // A container's escape codes must not reach the terminal.
    Ok(lines.map(|line| line.chars().filter(|c| !c.is_control()).take(LOG_LINE_CHARS).collect()).collect())
}
