//! The settings that an update carries over from the running endpoint.
//!
//! UpdateEndpoint deploys a new config and a new model whole, so whatever they leave out is turned off. A setting that
//! `deploy` has a flag for follows the flag. Any other is carried over, or else the update is refused.

use serde_json::{Map, Value};
use tailrace_aws::Aws;

use crate::endpoint::{Endpoint, look_up, variants};
use crate::{Container, Error, Order, command_line, items};

const OF_MODEL: [&str; 2] = ["VpcConfig", "EnableNetworkIsolation"];
/// How the image is pulled and watched, which holds for another tag of the same repository.
const OF_IMAGE: [&str; 2] = ["ImageConfig", "ContainerMetricsConfig"];
const OF_CONFIG: [&str; 9] = [
    "KmsKeyId",
    "DataCaptureConfig",
    "VpcConfig",
    "EnableNetworkIsolation",
    "ExecutionRoleArn",
    "ExplainerConfig",
    "MetricsConfig",
    "TracingConfig",
    "CrossRegionTrafficConfig",
];
const OF_VARIANT: [&str; 5] = [
    "RoutingConfig",
    "ManagedInstanceScaling",
    "CoreDumpConfig",
    "EnableSSMAccess",
    "VariantInstanceProvisionTimeoutInSeconds",
];
/// A variant's settings that hold for one instance type. To lose them would change what is billed.
const OF_INSTANCE_TYPE: [&str; 2] = ["CapacityReservationConfig", "AcceleratorPartitionLayouts"];

type Fields = Map<String, Value>;

/// Fields for each part of CreateModel and CreateEndpointConfig.
#[derive(Default)]
pub(crate) struct Inherited {
    /// The config that they come from.
    pub config_name: String,
    pub model: Fields,
    pub container: Fields,
    pub config: Fields,
    pub variant: Fields,
}

impl Inherited {
    /// Empty if there is no such endpoint yet.
    pub async fn read(aws: &Aws, order: &Order) -> Result<Self, Error> {
        let name = &order.name;
        let Some(endpoint) = Endpoint::describe(aws, name).await?.filter(|it| it.status() != "Deleting") else {
            return Ok(Self::default());
        };
        let refusal = |problem: String| {
            let delete = command_line(aws, &format!("delete {name}"));
            Error::Refused(format!("`{name}` {problem}; choose another --name, or first run `{delete}`"))
        };
        // An endpoint that has failed is replaced in any case.
        let describe = async |kind: &str, word: &str, name: &str| match look_up(aws, kind, name).await? {
            None if endpoint.status() != "Failed" => Err(refusal(format!(
                "runs the {word} {name}, which has been deleted, so an update cannot keep its VPC or its encryption"
            ))),
            described => Ok(described.unwrap_or_default()),
        };

        let config_name = endpoint.latest_config();
        let config = describe("EndpointConfig", "config", config_name).await?;
        if let Some(problem) = obstacle(&config, order) {
            return Err(refusal(problem));
        }
        let model = match config["ProductionVariants"][0]["ModelName"].as_str() {
            Some(model_name) => describe("Model", "model", model_name).await?,
            None => Value::Null,
        };
        Ok(Self::of(config_name, &config, &model, order))
    }

    fn of(config_name: &str, config: &Value, model: &Value, order: &Order) -> Self {
        let old_variant = &config["ProductionVariants"][0];
        let mut variant = pick(old_variant, &OF_VARIANT);
        if old_variant["InstanceType"] == order.instance_type {
            variant.extend(pick(old_variant, &OF_INSTANCE_TYPE));
            if order.machine_image().is_none() {
                variant.extend(pick(old_variant, &["InferenceAmiVersion"]));
            }
        }
        let old_container = model.get("PrimaryContainer").unwrap_or(&model["Containers"][0]);
        let container = match (&order.container, old_container["Image"].as_str()) {
            (Container::Other(new), Some(old)) if repository(new) == repository(old) => pick(old_container, &OF_IMAGE),
            _ => Fields::new(),
        };
        Self {
            config_name: config_name.to_owned(),
            model: pick(model, &OF_MODEL),
            container,
            config: pick(config, &OF_CONFIG),
            variant,
        }
    }

    /// For the user to read. Routing is left out, since every config of Tailrace's own has it.
    pub fn names(&self) -> Vec<&str> {
        let parts = [&self.model, &self.container, &self.config, &self.variant];
        parts.into_iter().flat_map(Fields::keys).map(String::as_str).filter(|name| *name != "RoutingConfig").collect()
    }
}

/// What an update could neither keep nor drop without harm.
fn obstacle(config: &Value, order: &Order) -> Option<String> {
    let variant = items(&config["ProductionVariants"]).first()?;
    let all_variants = Vec::from_iter(variants(config).filter_map(|it| it["VariantName"].as_str()));
    let bound_setting = OF_INSTANCE_TYPE.into_iter().find(|&key| is_set(&variant[key]));
    if all_variants.len() > 1 {
        Some(format!("has the variants {}, and a deployment would leave only one", all_variants.join(", ")))
    } else if is_set(&config["AsyncInferenceConfig"]) {
        Some("is asynchronous, and a deployment makes a real-time endpoint".to_owned())
    } else if variant["ModelName"].is_null() {
        Some("hosts inference components, which a deployment would leave without instances".to_owned())
    } else {
        let lost = bound_setting.filter(|_| variant["InstanceType"] != order.instance_type);
        lost.map(|key| format!("has a {key} for its own instance type, which {} would lose", order.instance_type))
    }
}

/// A description may spell out a default that the request had left out.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(list) => !list.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// The values' own keys are sorted, since models and configs are named after their text.
fn pick(described: &Value, keys: &[&str]) -> Fields {
    let field = |&key: &&str| {
        let mut value = described.get(key).filter(|value| is_set(value))?.clone();
        value.sort_all_objects();
        Some((key.to_owned(), value))
    };
    keys.iter().filter_map(field).collect()
}

/// An image's URI without its tag or digest.
fn repository(uri: &str) -> &str {
    let last_part = uri.rfind('/').unwrap_or(0);
    uri[last_part..].find([':', '@']).map_or(uri, |end| &uri[..last_part + end])
}
