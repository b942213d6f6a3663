//! Autoscaling on the requests that an instance has open.

use serde_json::{Value, json};
use tailrace_aws::{Aws, Service};

use crate::call::Request;
use crate::{Error, items};

const POLICY: &str = "tailrace-concurrent-requests";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    pub min: u32,
    pub max: u32,
    /// Concurrent requests for each instance.
    pub target: f64,
}

fn request(operation: &'static str, endpoint: &str, variant: &str, mut input: Value) -> Request {
    let resource = format!("endpoint/{endpoint}/variant/{variant}");
    input["ServiceNamespace"] = "sagemaker".into();
    input["ScalableDimension"] = "sagemaker:variant:DesiredInstanceCount".into();
    match operation {
        "DescribeScalableTargets" => input["ResourceIds"] = json!([resource]),
        _ => input["ResourceId"] = resource.into(),
    }
    Request(Service::AUTOSCALING, operation, input)
}

impl Scaling {
    pub(crate) fn check(&self, instances: u32, instance_type: &str) -> Result<(), Error> {
        let Self { min, max, .. } = self;
        let problem = if min > max {
            format!("--min-instances is {min}, which is more than --max-instances, {max}")
        } else if !(min..=max).contains(&&instances) {
            format!("--instances must be from {min} to {max}, as autoscaling is; got {instances}")
        } else if instance_type.starts_with("ml.t2.") {
            format!("SageMaker does not scale {instance_type}, which is burstable; choose another --instance-type")
        } else {
            return Ok(());
        };
        Err(Error::Refused(problem))
    }

    pub(crate) fn requests(&self, endpoint: &str, variant: &str) -> [Request; 2] {
        let metric = json!({"PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"});
        let policy = json!({
            "PolicyName": POLICY,
            "PolicyType": "TargetTrackingScaling",
            "TargetTrackingScalingPolicyConfiguration": {
                "TargetValue": self.target,
                "PredefinedMetricSpecification": metric,
                "ScaleOutCooldown": 60,
                "ScaleInCooldown": 300,
            },
        });
        let target = json!({"MinCapacity": self.min, "MaxCapacity": self.max});
        [("RegisterScalableTarget", target), ("PutScalingPolicy", policy)]
            .map(|(operation, input)| request(operation, endpoint, variant, input))
    }

    pub(crate) async fn apply(&self, aws: &Aws, endpoint: &str, variant: &str) -> Result<(), tailrace_aws::Error> {
        for request in self.requests(endpoint, variant) {
            request.send(aws).await?;
        }
        Ok(())
    }
}

/// A variant that is registered for autoscaling.
pub(crate) struct Scaled {
    pub variant: String,
    /// As RegisterScalableTarget takes it.
    capacity: Value,
    /// Tailrace's policy, as PutScalingPolicy takes it.
    own_policy: Option<Value>,
    pub has_other_policies: bool,
}

impl Scaled {
    pub async fn find(aws: &Aws, endpoint: &str, variant: &str) -> Result<Option<Self>, tailrace_aws::Error> {
        let targets = request("DescribeScalableTargets", endpoint, variant, json!({})).send(aws).await?;
        let Some(target) = items(&targets["ScalableTargets"]).first() else { return Ok(None) };
        let policies = request("DescribeScalingPolicies", endpoint, variant, json!({})).send(aws).await?;
        let (own, others): (Vec<_>, Vec<_>) =
            items(&policies["ScalingPolicies"]).iter().partition(|it| it["PolicyName"] == POLICY);
        let pick = |from: &Value, keys: &[&str]| keys.iter().map(|&key| (key, from[key].clone())).collect();
        Ok(Some(Self {
            variant: variant.to_owned(),
            capacity: pick(target, &["MinCapacity", "MaxCapacity"]),
            own_policy: own
                .first()
                .map(|it| pick(it, &["PolicyName", "PolicyType", "TargetTrackingScalingPolicyConfiguration"])),
            has_other_policies: !others.is_empty(),
        }))
    }

    pub fn is_ours_alone(&self) -> bool {
        self.own_policy.is_some() && !self.has_other_policies
    }

    pub async fn restore(&self, aws: &Aws, endpoint: &str) -> Result<(), tailrace_aws::Error> {
        request("RegisterScalableTarget", endpoint, &self.variant, self.capacity.clone()).send(aws).await?;
        let Some(policy) = self.own_policy.clone() else { return Ok(()) };
        request("PutScalingPolicy", endpoint, &self.variant, policy).send(aws).await.map(drop)
    }
}

/// All its policies go with it.
pub(crate) async fn deregister(aws: &Aws, endpoint: &str, variant: &str) -> Result<(), tailrace_aws::Error> {
    match request("DeregisterScalableTarget", endpoint, variant, json!({})).send(aws).await {
        Err(error) if !error.is("ObjectNotFoundException") => Err(error),
        _ => Ok(()),
    }
}
