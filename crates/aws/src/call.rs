//! The services that speak JSON, and the retries that all calls share.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;

use crate::{Aws, Error, error_in, root_cause};

/// The code with which `tailrace local` refuses what it lacks.
pub const UNSUPPORTED: &str = "UnsupportedOperation";

/// Jitter lengthens each pause by up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(75))
    .with_max_delay(Duration::from_secs(5))
    .with_factor(3.0)
    .with_jitter()
    .without_max_times();
const ATTEMPTS: u32 = 5;
/// SageMaker allows some calls only once a second, for a whole account.
const THROTTLED_ATTEMPTS: u32 = 10;
const MAX_REPLY_BYTES: usize = 64 << 20;
pub(crate) const MAX_PAGES: usize = 10_000;
/// A larger body may take longer to send than a reply may take to come.
const SMALL_BODY_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    /// As in a signature and an IAM action.
    pub name: &'static str,
    /// As in `AWS_ENDPOINT_URL_ECR`.
    variable: &'static str,
    host: &'static str,
    /// What `X-Amz-Target` starts with.
    pub target: &'static str,
    content_type: &'static str,
}

impl Service {
    pub const SAGEMAKER: Self = Self::new("sagemaker", "SAGEMAKER", "api.sagemaker", "SageMaker");
    pub const ECR: Self = Self::new("ecr", "ECR", "api.ecr", "AmazonEC2ContainerRegistry_V20150921");
    pub const LOGS: Self = Self::new("logs", "CLOUDWATCH_LOGS", "logs", "Logs_20140328");
    pub const AUTOSCALING: Self = Self::new(
        "application-autoscaling",
        "APPLICATION_AUTO_SCALING",
        "application-autoscaling",
        "AnyScaleFrontendService",
    );
    pub const PRICING: Self = Self::new("pricing", "PRICING", "api.pricing", "AWSPriceListService");
    pub const CLOUDWATCH: Self = Self {
        content_type: "application/x-amz-json-1.0",
        ..Self::new("monitoring", "CLOUDWATCH", "monitoring", "GraniteServiceVersion20100801")
    };

    const fn new(name: &'static str, variable: &'static str, host: &'static str, target: &'static str) -> Self {
        Self { name, variable, host, target, content_type: "application/x-amz-json-1.1" }
    }
}

impl Aws {
    pub async fn call(&self, service: Service, operation: &str, input: &Value) -> Result<Value, Error> {
        self.with_retries(|| self.call_once(self.region(), service, operation, input)).await
    }

    /// The list `key` of every page.
    pub async fn list(
        &self,
        service: Service,
        operation: &str,
        mut input: Value,
        key: &str,
    ) -> Result<Vec<Value>, Error> {
        let mut all = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.call(service, operation, &input).await?;
            all.extend_from_slice(page[key].as_array().map_or(&[], Vec::as_slice));
            match page["NextToken"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => input["NextToken"] = token.into(),
                None => return Ok(all),
            }
        }
        Err(Error::lasting(format!("{}:{operation} has more than {MAX_PAGES} pages", service.name)))
    }

    /// Whether the service would know of the endpoints that are invoked: AWS knows nothing of a stand-in's.
    pub fn is_beside_runtime(&self, service: Service) -> bool {
        self.is_real() || self.own_endpoint(service.variable).is_some()
    }

    /// The caller's own.
    pub async fn account(&self) -> Result<String, Error> {
        let url = self.url("STS", "sts");
        let unreachable = |error| Error::transient(format!("cannot reach {url}: {}", root_cause(&error)));
        let request = self.client.post(format!("{url}/")).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut request = request.body("Action=GetCallerIdentity&Version=2011-06-15").build().map_err(unreachable)?;
        self.sign(&mut request, "sts").await?;
        let response = self.client.execute(request).await.map_err(unreachable)?;
        let (status, body) = (response.status(), read_reply(response).await?);
        let field = |name| {
            let document = roxmltree::Document::parse(str::from_utf8(&body).ok()?.trim_start()).ok()?;
            document.descendants().find(|node| node.tag_name().name() == name)?.text().map(str::to_owned)
        };
        field("Account").ok_or_else(|| Error::refusal("sts:GetCallerIdentity", status, field("Code").as_deref(), ""))
    }

    /// Fetches a URL that AWS has signed already.
    pub async fn download(&self, url: &str) -> Result<Response, Error> {
        let fetched = self.client.get(url).send().await.and_then(Response::error_for_status);
        fetched.map_err(|error| Error::transient(format!("a download failed: {}", root_cause(&error.without_url()))))
    }

    pub(crate) fn url_of(&self, region: &str, service: Service) -> String {
        self.url_in(region, service.variable, service.host)
    }

    pub(crate) async fn call_once(
        &self,
        region: &str,
        service: Service,
        operation: &str,
        input: &Value,
    ) -> Result<Value, Error> {
        let (url, body) = (self.url_of(region, service), input.to_string());
        let unreachable = |error| Error::transient(format!("cannot reach {url}: {}", root_cause(&error)));
        let client = self.client_for(body.len());
        let request = client.post(format!("{url}/")).header(CONTENT_TYPE, service.content_type);
        let request = request.header("x-amz-target", format!("{}.{operation}", service.target));
        let mut request = request.body(body).build().map_err(unreachable)?;
        self.sign_for(&mut request, service.name, region).await?;
        let token = request.headers().get("x-amz-security-token").and_then(|token| token.to_str().ok());
        let token = token.filter(|token| !token.is_empty()).map(str::to_owned);
        let response = client.execute(request).await.map_err(unreachable)?;
        let (status, headers) = (response.status(), response.headers().clone());
        let (bytes, call) = (read_reply(response).await?, format!("{}:{operation}", service.name));
        match serde_json::from_slice::<Value>(&bytes) {
            Ok(output) if status.is_success() => Ok(output),
            Err(_) if status.is_success() && bytes.is_empty() => Ok(Value::Null),
            Err(_) if status.is_success() => Err(Error::lasting(format!("{url} did not answer {call} with JSON"))),
            body => {
                let body = body.unwrap_or_default();
                let (name, said) = error_in(&headers, &body);
                // AWS answers a bad signature with the request's own headers.
                let said = token.map_or(said.to_owned(), |token| said.replace(&token, "(hidden)"));
                Err(Error::refusal(&call, status, name, &said))
            }
        }
    }

    pub(crate) fn client_for(&self, body_bytes: usize) -> &reqwest::Client {
        if body_bytes > SMALL_BODY_BYTES { &self.upload_client } else { &self.client }
    }

    pub(crate) async fn with_retries<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut attempts, mut has_renewed) = (0, false);
        let mut pauses = BACKOFF.build();
        loop {
            let error = match attempt().await {
                Err(error) => error,
                done => return done,
            };
            attempts += 1;
            if error.is_expiry() && !has_renewed {
                has_renewed = true;
                self.forget_credentials().await;
            } else if error.is_transient
                && attempts < if error.is_throttling() { THROTTLED_ATTEMPTS } else { ATTEMPTS }
                && let Some(pause) = pauses.next()
            {
                tokio::time::sleep(pause).await;
            } else {
                return Err(error);
            }
        }
    }
}

pub(crate) async fn read_reply(mut response: Response) -> Result<Vec<u8>, Error> {
    let broke_off = |error| Error::transient(format!("a reply from AWS broke off: {}", root_cause(&error)));
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broke_off)? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_REPLY_BYTES {
            return Err(Error::lasting(format!("a reply from AWS is over {} MiB", MAX_REPLY_BYTES >> 20)));
        }
    }
    Ok(bytes)
}
