//! The calls that put artifacts in a bucket and take them out. It is no general S3.

mod listing;
mod multipart;
mod objects;
mod paused;
mod receive;
mod store;
mod stored;
mod walk;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use roxmltree::{Document, Node};
pub(crate) use store::Store;

use crate::headers::host;
use crate::protocol::{Fault, read_body, xml_reply};
use crate::{Cloud, S3, blocking};

/// Enough for the list of 10,000 parts.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
/// Any other parameter names a feature, such as `acl` or `tagging`.
const PLAIN_PARAMETERS: &str = "list-type prefix delimiter max-keys marker start-after continuation-token encoding-type \
    fetch-owner key-marker upload-id-marker max-uploads max-parts part-number-marker max-buckets bucket-region \
    AWSAccessKeyId Signature Expires";

struct Call {
    store: Arc<Store>,
    bucket: String,
    key: String,
    query: BTreeMap<String, String>,
    headers: HeaderMap,
}

impl Call {
    fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Off the threads that serve.
    async fn run(
        self,
        work: impl FnOnce(&Self) -> Result<Response, Fault> + Send + 'static,
    ) -> Result<Response, Fault> {
        blocking(move || work(&self)).await
    }
}

fn no_content<T>(_: T) -> Response {
    StatusCode::NO_CONTENT.into_response()
}

/// The texts of these fields, for each `element` of a request's document.
async fn read_list<const N: usize>(body: Body, element: &str, fields: [&str; N]) -> Result<Vec<[String; N]>, Fault> {
    let malformed = || Fault::new(400, "MalformedXML", "The XML you provided was not well-formed or is too large.");
    let text = read_body(body, MAX_DOCUMENT_BYTES)
        .await
        .and_then(|bytes| String::from_utf8(bytes).ok())
        .ok_or_else(malformed)?;
    let options = roxmltree::ParsingOptions { nodes_limit: 200_000, ..Default::default() };
    let document = Document::parse_with_options(&text, options).map_err(|_| malformed())?;
    let field =
        |node: Node<'_, '_>, name| node.children().find(|it| it.tag_name().name() == name)?.text().map(str::to_owned);
    let listed = document.root_element().children().filter(|node| node.tag_name().name() == element);
    Ok(listed.map(|node| fields.map(|name| field(node, name).unwrap_or_default())).collect())
}

pub(crate) async fn answer(cloud: &Cloud, request: Request) -> Result<Response, Fault> {
    if cloud.options.s3 != S3::Own {
        return Err(Fault::unsupported("S3 when it is given --s3; point AWS_ENDPOINT_URL_S3 at that one"));
    }
    let (head, body) = request.into_parts();
    let path = percent_decode_str(head.uri.path()).decode_utf8();
    let path = path.map_err(|_| Fault::new(400, "InvalidURI", "The key is not UTF-8."))?;
    let path = path.strip_prefix('/').unwrap_or(&path);
    let (bucket, key) = match host(&head.headers).strip_suffix(".localhost") {
        Some(bucket) => (bucket, path),
        None => path.split_once('/').unwrap_or((path, "")),
    };
    let query: BTreeMap<_, _> =
        form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let is_plain = |name: &str| {
        name.to_lowercase().starts_with("x-")
            || name.starts_with("response-")
            || PLAIN_PARAMETERS.split_whitespace().any(|it| it == name)
    };
    let features = Vec::from_iter(query.keys().map(String::as_str).filter(|name| !is_plain(name))).join("&");
    if head.headers.contains_key("x-amz-copy-source") {
        return Err(Fault::unsupported("s3:CopyObject"));
    }
    let (has_bucket, has_key) = (!bucket.is_empty(), !key.is_empty());
    let call = Call {
        store: Arc::clone(&cloud.buckets),
        bucket: bucket.into(),
        key: key.into(),
        query,
        headers: head.headers,
    };
    match (head.method.as_str(), has_key, features.as_str()) {
        ("GET", false, "") if !has_bucket => call.run(listing::buckets).await,
        ("PUT", false, "") => {
            read_body(body, MAX_DOCUMENT_BYTES).await;
            call.store.create_bucket(&call.bucket).map(IntoResponse::into_response)
        }
        ("HEAD", false, "") => call.store.bucket(&call.bucket).map(|_| ().into_response()),
        ("DELETE", false, "") => call.run(|call| call.store.delete_bucket(&call.bucket).map(no_content)).await,
        ("GET", false, "location") => call.store.bucket(&call.bucket).map(|_| xml_reply("LocationConstraint", "")),
        ("GET", false, "") => call.run(listing::objects).await,
        ("GET", false, "uploads") => call.run(multipart::list_uploads).await,
        ("POST", false, "delete") => objects::delete_several(call, body).await,
        ("GET" | "HEAD", true, "") => objects::get(&call).await,
        ("PUT", true, "") => objects::put(call, body).await,
        ("DELETE", true, "") => call.run(|call| call.store.delete(&call.bucket, &call.key).map(no_content)).await,
        ("POST", true, "uploads") => call.run(multipart::begin).await,
        ("PUT", true, "partNumber&uploadId") => multipart::put_part(call, body).await,
        ("GET", true, "uploadId") => call.run(multipart::list_parts).await,
        ("POST", true, "uploadId") => multipart::finish(call, body).await,
        ("DELETE", true, "uploadId") => call.run(multipart::abort).await,
        (method, ..) => {
            let of = if has_key { "an object" } else { "a bucket" };
            Err(Fault::unsupported(format!("s3: {method} ?{features} of {of}")))
        }
    }
}
