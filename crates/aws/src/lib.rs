//! Credentials from wherever the AWS tools find them, and signed calls with them.

mod http;
mod s3;

use std::time::{Duration, SystemTime};

use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
pub use http::{install_tls, root_cause};
use reqwest::{Client, Method, RequestBuilder};
pub use s3::{Bucket, Head, Object};
use tokio::sync::Mutex;

const DEFAULT_REGION: &str = "us-east-1";
/// Credentials are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// The same call may succeed later.
    pub is_transient: bool,
}

impl Error {
    fn lasting(message: String) -> Self {
        Self { message, is_transient: false }
    }

    pub fn transient(message: String) -> Self {
        Self { message, is_transient: true }
    }
}

pub struct Aws {
    config: SdkConfig,
    client: Client,
    /// `Some(None)` once it is known that there are none.
    credentials: Mutex<Option<Option<Credentials>>>,
}

impl Aws {
    pub async fn from_env() -> Result<Self, Error> {
        let client =
            http::client().map_err(|error| Error::lasting(format!("cannot set up HTTPS: {}", root_cause(&error))))?;
        let config =
            aws_config::defaults(BehaviorVersion::latest()).http_client(http::for_sdk(client.clone())).load().await;
        Ok(Self { config, client, credentials: Mutex::default() })
    }

    fn region(&self) -> &str {
        self.config.region().map_or(DEFAULT_REGION, AsRef::as_ref)
    }

    async fn credentials(&self) -> Result<Option<Credentials>, Error> {
        let mut known = self.credentials.lock().await;
        let expiry = known.iter().flatten().find_map(Credentials::expiry);
        if let Some(provider) = self.config.credentials_provider()
            && (known.is_none() || expiry.is_some_and(|expiry| expiry < SystemTime::now() + RENEWAL_MARGIN))
        {
            *known = Some(match provider.provide_credentials().await {
                Ok(credentials) => Some(credentials),
                Err(CredentialsError::CredentialsNotLoaded(_)) => None,
                Err(error) => {
                    return Err(Error::lasting(format!("cannot get AWS credentials: {}", root_cause(&error))));
                }
            });
        }
        Ok(known.clone().flatten())
    }

    /// A request without a body. With no credentials it goes unsigned, as public data allows.
    async fn request(
        &self,
        method: Method,
        url: &str,
        [service, region]: [&str; 2],
        settings: SigningSettings,
    ) -> Result<RequestBuilder, Error> {
        let request = self.client.request(method.clone(), url);
        let Some(credentials) = self.credentials().await? else { return Ok(request) };
        let signed = || -> Result<_, Box<dyn std::error::Error>> {
            let identity = credentials.into();
            let parameters =
                SigningParams::builder().identity(&identity).name(service).region(region).time(SystemTime::now());
            let signable = SignableRequest::new(method.as_str(), url, std::iter::empty(), SignableBody::empty())?;
            let (instructions, _) = sign(signable, &parameters.settings(settings).build()?.into())?.into_parts();
            Ok(instructions.headers().fold(request, |request, (name, value)| request.header(name, value)))
        };
        signed().map_err(|error| Error::lasting(format!("cannot sign a request for {url}: {}", root_cause(&*error))))
    }
}
