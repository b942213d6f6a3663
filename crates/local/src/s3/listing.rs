use std::fs;
use std::os::unix::fs::MetadataExt;

use axum::response::Response;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tailrace_wire::sagemaker::ACCOUNT;

use super::Call;
use super::stored::Stored;
use super::walk::Walk;
use crate::protocol::{Fault, element, iso_time, xml_reply};

const PAGE: usize = 1000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');

pub(super) fn buckets(call: &Call) -> Result<Response, Fault> {
    let bucket = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let created = iso_time(call.store.bucket(&name).ok()?.metadata().ok()?.mtime() as f64);
        Some(format!("<Bucket>{}{}</Bucket>", element("Name", name), element("CreationDate", created)))
    };
    let mut listed = Vec::from_iter(fs::read_dir(&call.store.buckets)?.flatten().filter_map(bucket));
    listed.sort();
    let content = format!("<Owner>{}</Owner><Buckets>{}</Buckets>", element("ID", ACCOUNT), listed.concat());
    Ok(xml_reply("ListAllMyBucketsResult", &content))
}

/// The fields that objects and parts have alike.
pub(super) fn described(Stored { object, modified }: &Stored) -> String {
    element("LastModified", iso_time(*modified)) + &element("ETag", &object.etag) + &element("Size", object.size)
}

/// Both versions of the call.
pub(super) fn objects(call: &Call) -> Result<Response, Fault> {
    let [prefix, delimiter, encoding] = ["prefix", "delimiter", "encoding-type"].map(|name| call.parameter(name));
    let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    let spell = |name, text: &str| element(name, if encoding == "url" { escape(text) } else { text.to_owned() });
    let token = percent_decode_str(call.parameter("continuation-token")).decode_utf8_lossy();
    let after = call.parameter("marker").max(call.parameter("start-after")).max(&token);
    let limit = call.parameter("max-keys").parse().unwrap_or(PAGE).min(PAGE);

    let place = |last: &str| [call.bucket.as_str(), prefix, delimiter, last].map(str::to_owned);
    let folder = call.store.bucket(&call.bucket)?;
    let mut walk = call.store.paused.take(&place(after)).unwrap_or_else(|| Walk::new(folder, prefix));
    let (mut page, mut last) = (Vec::new(), after.to_owned());
    let is_truncated = loop {
        let Some(stored) = walk.first_after(&last) else { break false };
        let key = stored.object.key.as_str();
        let at = key[prefix.len()..].find(delimiter).filter(|_| !delimiter.is_empty());
        let common = at.map(|at| &key[..prefix.len() + at + delimiter.len()]);
        match common {
            Some(common) if common <= last.as_str() => {
                walk.pass(common);
                continue;
            }
            _ if page.len() == limit => break limit > 0,
            Some(common) => page.push(format!("<CommonPrefixes>{}</CommonPrefixes>", spell("Prefix", common))),
            None => {
                let fields = spell("Key", key) + &described(&stored) + &element("StorageClass", "STANDARD");
                page.push(format!("<Contents>{fields}</Contents>"));
            }
        }
        last = common.unwrap_or(key).to_owned();
    };
    if is_truncated {
        call.store.paused.keep(place(&last), walk);
    }
    let next = is_truncated.then(|| match call.parameter("list-type") {
        "2" => element("NextContinuationToken", escape(&last)),
        _ => spell("NextMarker", &last),
    });
    let fields = [
        element("Name", &call.bucket)
            + &spell("Prefix", prefix)
            + &element("MaxKeys", limit)
            + &element("KeyCount", page.len()),
        element("IsTruncated", is_truncated) + &next.unwrap_or_default(),
        if delimiter.is_empty() { String::new() } else { spell("Delimiter", delimiter) },
        if encoding == "url" { element("EncodingType", "url") } else { String::new() },
        page.concat(),
    ];
    Ok(xml_reply("ListBucketResult", &fields.concat()))
}
