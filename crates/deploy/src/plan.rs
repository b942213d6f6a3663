//! The names and the requests of a deployment. Nothing here calls AWS.

use serde_json::{Map, Value, json};
use twox_hash::XxHash3_64;

use crate::Order;
use crate::call::Request;
use crate::inherited::Inherited;

const MARK: &str = "-tailrace-";
const HASH_DIGITS: usize = 12;
const MAX_STEM: usize = 63 - MARK.len() - HASH_DIGITS;

fn hash(text: &str) -> String {
    format!("{:016x}", XxHash3_64::oneshot(text.as_bytes()))[..HASH_DIGITS].to_owned()
}

/// What the names of all the models and configs that were made for an endpoint start with.
pub(crate) fn family_of(endpoint: &str) -> String {
    // SageMaker takes names that differ only in case for the same.
    match endpoint.to_lowercase() {
        short if short.len() <= MAX_STEM => format!("{short}{MARK}"),
        long => format!("{}{}{MARK}", &long[..MAX_STEM - HASH_DIGITS], hash(&long)),
    }
}

pub(crate) fn was_made_for(endpoint: &str, name: &str) -> bool {
    let rest = name.strip_prefix(&family_of(endpoint));
    rest.is_some_and(|rest| rest.len() == HASH_DIGITS && rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The only archive that SageMaker unpacks. A `.mar` reaches the container as it is.
pub(crate) fn is_tar_gz(name: &str) -> bool {
    [".tar.gz", ".tgz"].iter().any(|ending| name.to_lowercase().ends_with(ending))
}

fn with(mut object: Value, fields: &Map<String, Value>) -> Value {
    for (key, value) in fields {
        object[key] = value.clone();
    }
    object
}

pub(crate) struct DeployPlan {
    pub config_name: String,
    pub create_model: Request,
    pub create_config: Request,
}

impl DeployPlan {
    /// `data_uri` is that of a prefix, or of one object.
    pub fn new(order: &Order, image_uri: &str, data_uri: &str, volume_gb: Option<u64>, inherited: &Inherited) -> Self {
        let named = |key: &str, content: Value| {
            let name = family_of(&order.name) + &hash(&content.to_string());
            let mut input = json!({key: name});
            content.as_object().into_iter().flatten().for_each(|(key, value)| input[key] = value.clone());
            (name, input)
        };
        let kind = if data_uri.ends_with('/') { "S3Prefix" } else { "S3Object" };
        let compression = if is_tar_gz(data_uri) { "Gzip" } else { "None" };
        let container = json!({
            "Image": image_uri,
            "ModelDataSource": {"S3DataSource": {"S3Uri": data_uri, "S3DataType": kind, "CompressionType": compression}},
            "Environment": order.environment,
        });
        let model =
            json!({"PrimaryContainer": with(container, &inherited.container), "ExecutionRoleArn": order.role_arn});
        let (model_name, model) = named("ModelName", with(model, &inherited.model));

        let mut variant = json!({
            "VariantName": order.variant,
            "ModelName": model_name,
            "InstanceType": order.instance_type,
            "InitialInstanceCount": order.instances,
            "InitialVariantWeight": 1.0,
            // Answers differ so much in length that the default, which is random, leaves instances idle.
            "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
        });
        let optional = [
            ("VolumeSizeInGB", volume_gb),
            ("ModelDataDownloadTimeoutInSeconds", order.download_seconds.map(u64::from)),
            ("ContainerStartupHealthCheckTimeoutInSeconds", order.startup_seconds.map(u64::from)),
        ];
        for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            variant[key] = value.into();
        }
        if let Some(name) = order.machine_image() {
            variant["InferenceAmiVersion"] = name.into();
        }
        let config = json!({"ProductionVariants": [with(variant, &inherited.variant)]});
        let (config_name, config) = named("EndpointConfigName", with(config, &inherited.config));
        Self {
            config_name,
            create_model: Request::sagemaker("CreateModel", model),
            create_config: Request::sagemaker("CreateEndpointConfig", config),
        }
    }
}

#[test]
fn long_names_that_begin_alike_keep_their_models_apart() {
    let [first, second] = ["1", "2"].map(|end| "a-".repeat(31) + end);
    let name = family_of(&first) + &hash("model");
    assert!(tailrace_aws::is_resource_name(&name));
    assert!(was_made_for(&first, &name) && was_made_for(&first.to_uppercase(), &name));
    assert!(!was_made_for(&second, &name) && !was_made_for("a", "a-tailrace-mine"));
}
