//! Endpoints as they are shown: their status, their instances and what those cost.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tailrace_aws::{Aws, hourly_price};

use crate::Error;
use crate::endpoint::{CALLS_AT_ONCE, Endpoint, look_up, variants};

#[derive(Clone, Debug)]
pub struct Listed {
    pub name: String,
    pub status: String,
    pub failure_reason: Option<String>,
    pub fleets: Vec<Fleet>,
}

/// One variant's instances.
#[derive(Clone, Debug)]
pub struct Fleet {
    pub variant: String,
    /// `None` if it is serverless, or its config has been deleted.
    pub instance_type: Option<String>,
    pub instances: u64,
}

impl Listed {
    async fn of(aws: &Aws, endpoint: Endpoint) -> Result<Self, Error> {
        let config = look_up(aws, "EndpointConfig", endpoint.config()).await?.unwrap_or_default();
        let fleet = |variant: &Value| {
            let same = |other: &&Value| other["VariantName"] == variant["VariantName"];
            let running = variants(&endpoint.0).find(same).and_then(|it| it["CurrentInstanceCount"].as_u64());
            let running = running.filter(|_| endpoint.status() != "Creating");
            Fleet {
                variant: variant["VariantName"].as_str().unwrap_or_default().to_owned(),
                instance_type: variant["InstanceType"].as_str().map(str::to_owned),
                instances: running.or(variant["InitialInstanceCount"].as_u64()).unwrap_or_default(),
            }
        };
        Ok(Self {
            name: endpoint.name().to_owned(),
            status: endpoint.status().to_owned(),
            failure_reason: endpoint.0["FailureReason"].as_str().map(str::to_owned),
            fleets: variants(if config.is_null() { &endpoint.0 } else { &config }).map(fleet).collect(),
        })
    }

    /// `None` if it is unknown.
    pub fn hourly_cost(&self) -> Option<f64> {
        let cost = |fleet: &Fleet| Some(hourly_price(fleet.instance_type.as_deref()?)? * fleet.instances as f64);
        match self.status.as_str() {
            "Failed" => Some(0.0),
            _ if self.fleets.is_empty() => None,
            _ => self.fleets.iter().map(cost).sum(),
        }
    }
}

pub async fn describe(aws: &Aws, name: &str) -> Result<Option<Listed>, Error> {
    let Some(endpoint) = Endpoint::describe(aws, name).await? else { return Ok(None) };
    Listed::of(aws, endpoint).await.map(Some)
}

/// By name.
pub async fn list(aws: &Aws) -> Result<Vec<Listed>, Error> {
    let mut endpoints = Endpoint::all(aws).await?;
    endpoints.sort_by(|a, b| a.name().cmp(b.name()));
    stream::iter(endpoints).map(|endpoint| Listed::of(aws, endpoint)).buffered(CALLS_AT_ONCE).try_collect().await
}
