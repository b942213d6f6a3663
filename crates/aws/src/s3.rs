//! Reads objects from one bucket.

use std::ops::Range;
use std::sync::OnceLock;

use aws_sigv4::http_request::{PayloadChecksumKind, PercentEncodingMode, SigningSettings, UriPathNormalizationMode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_LENGTH, ETAG, IF_MATCH, RANGE};
use reqwest::{Method, RequestBuilder, Response, StatusCode};

use crate::{Aws, Error, domain, root_cause};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

pub struct Bucket {
    aws: Aws,
    name: String,
    /// In place of AWS's own.
    endpoint: Option<String>,
    /// Once S3 has said that the bucket is not in the configured one.
    region: OnceLock<String>,
}

/// One version of an object.
#[derive(Clone, Debug)]
pub struct Object {
    pub key: String,
    pub size: u64,
    pub etag: String,
}

pub enum Head {
    Found(Object),
    Absent,
    /// S3 also says this of an absent object, to whoever may not list the bucket.
    Denied,
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

impl Bucket {
    pub fn new(aws: Aws, name: &str) -> Result<Self, Error> {
        if !is_name(name) {
            return Err(Error::lasting(format!("`{name}` is not the name of a bucket; write s3://bucket/prefix")));
        }
        let endpoint = aws.own_endpoint("S3");
        Ok(Self { aws, name: name.to_owned(), endpoint, region: OnceLock::new() })
    }

    fn region(&self) -> &str {
        self.region.get().map_or(self.aws.region(), String::as_str)
    }

    fn url(&self, key: &str) -> String {
        url(self.endpoint.as_deref(), self.region(), &self.name, key)
    }

    async fn send(
        &self,
        method: Method,
        key: &str,
        adjust: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Error> {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let unreachable = |error| Error::transient(format!("cannot reach {}: {}", self.url(key), root_cause(&error)));
        let mut request = adjust(self.aws.client.request(method, self.url(key))).build().map_err(unreachable)?;
        // With no credentials it goes unsigned, as public data allows.
        self.aws.sign_with(&mut request, ["s3", self.region()], settings).await?;
        self.aws.client.execute(request).await.map_err(unreachable)
    }

    fn refusal(&self, key: &str, status: StatusCode) -> Error {
        let message = format!("S3 answered {status} for s3://{}/{key}", self.name);
        Error { message, is_transient: status.is_server_error() || [408, 429].contains(&status.as_u16()) }
    }

    pub async fn head(&self, key: &str) -> Result<Head, Error> {
        // Another call may learn the region meanwhile.
        let tried = self.region();
        let mut response = self.send(Method::HEAD, key, |request| request).await?;
        let named = response.headers().get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
        if let Some(region) = named.filter(|&region| is_name(region) && region != tried) {
            self.region.get_or_init(|| region.to_owned());
            response = self.send(Method::HEAD, key, |request| request).await?;
        }
        let header = |name| response.headers().get(name)?.to_str().ok();
        match (response.status(), header(CONTENT_LENGTH).and_then(|size| size.parse().ok()).zip(header(ETAG))) {
            (StatusCode::OK, Some((size, etag))) => {
                Ok(Head::Found(Object { key: key.to_owned(), size, etag: etag.to_owned() }))
            }
            (StatusCode::NOT_FOUND, _) => Ok(Head::Absent),
            (StatusCode::FORBIDDEN, _) => Ok(Head::Denied),
            (status, _) => Err(self.refusal(key, status)),
        }
    }

    /// Fails if the object has been replaced.
    pub async fn read(&self, object: &Object, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let (Object { key, etag, .. }, len) = (object, (range.end - range.start) as usize);
        let wanted = format!("bytes={}-{}", range.start, range.end - 1);
        let mut response =
            self.send(Method::GET, key, |request| request.header(RANGE, wanted).header(IF_MATCH, etag)).await?;
        match response.status() {
            StatusCode::PARTIAL_CONTENT => {}
            StatusCode::OK if range == (0..object.size) => {}
            StatusCode::PRECONDITION_FAILED => {
                return Err(Error::lasting(format!("s3://{}/{key} changed while it was read", self.name)));
            }
            status => return Err(self.refusal(key, status)),
        }
        let broke_off =
            |cause: String| Error::transient(format!("the download of s3://{}/{key} broke off: {cause}", self.name));
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() <= len
            && let Some(chunk) = response.chunk().await.map_err(|error| broke_off(root_cause(&error)))?
        {
            bytes.extend_from_slice(&chunk);
        }
        if bytes.len() == len { Ok(bytes) } else { Err(broke_off("the reply has the wrong length".to_owned())) }
    }
}

fn url(endpoint: Option<&str>, region: &str, bucket: &str, key: &str) -> String {
    let key = utf8_percent_encode(key, ESCAPED);
    let host = format!("s3.{region}.{}", domain(region));
    match endpoint {
        Some(endpoint) => format!("{endpoint}/{bucket}/{key}"),
        // The certificate covers one more label, no more.
        None if bucket.contains(|c: char| "._".contains(c) || c.is_ascii_uppercase()) => {
            format!("https://{host}/{bucket}/{key}")
        }
        None => format!("https://{bucket}.{host}/{key}"),
    }
}

#[test]
fn urls_follow_the_bucket_and_the_region() {
    assert_eq!(url(None, "eu-west-1", "b", "a b/é+.bin"), "https://b.s3.eu-west-1.amazonaws.com/a%20b/%C3%A9%2B.bin");
    assert_eq!(url(None, "cn-north-1", "b.c", "k"), "https://s3.cn-north-1.amazonaws.com.cn/b.c/k");
}
