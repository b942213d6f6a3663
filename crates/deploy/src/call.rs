//! One call to AWS, as it is sent and as it is shown.

use std::fmt;

use serde_json::Value;
use tailrace_aws::{Aws, Service};

#[derive(Clone, Debug)]
pub struct Call {
    pub service: &'static str,
    pub operation: &'static str,
    pub input: Value,
}

/// A call to a service that speaks JSON.
pub(crate) struct Request(pub Service, pub &'static str, pub Value);

impl Request {
    pub fn sagemaker(operation: &'static str, input: Value) -> Self {
        Self(Service::SAGEMAKER, operation, input)
    }

    pub async fn send(&self, aws: &Aws) -> Result<Value, tailrace_aws::Error> {
        aws.call(self.0, self.1, &self.2).await
    }

    /// For people to read, and so without the values of secret variables.
    pub fn shown(&self) -> Call {
        let mut input = self.2.clone();
        let variables = input.pointer_mut("/PrimaryContainer/Environment").and_then(Value::as_object_mut);
        for (name, value) in variables.into_iter().flatten() {
            if ["TOKEN", "SECRET", "KEY", "PASSWORD"].iter().any(|word| name.to_uppercase().ends_with(word)) {
                *value = "(hidden)".into();
            }
        }
        Call { service: self.0.name, operation: self.1, input }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} {}", self.service, self.operation, self.input)
    }
}
