use std::io::SeekFrom;
use std::ops::Range;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use chrono::DateTime;
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio_util::io::ReaderStream;

use super::receive::receive;
use super::stored::Stored;
use super::{Call, read_list};
use crate::headers::header;
use crate::protocol::{Fault, element, xml_reply};

pub(super) async fn put(call: Call, body: Body) -> Result<Response, Fault> {
    // A client that is still sending would not read a refusal.
    let file = receive(&call, body).await?;
    call.run(|call| Ok([("etag", call.store.put(&call.bucket, &call.key, file)?.object.etag)].into_response())).await
}

/// `None` for a header that is no single range, which S3 passes over.
fn range(header: &str, size: u64) -> Option<Range<u64>> {
    Some(match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => size.saturating_sub(count.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size),
    })
}

/// Also for HEAD, whose body the server drops.
pub(super) async fn get(call: &Call) -> Result<Response, Fault> {
    let path = Some(call.store.path(&call.bucket, &call.key)?).filter(|path| path.is_file());
    let path = path.ok_or_else(|| Fault::new(404, "NoSuchKey", "The specified key does not exist."))?;
    let mut file = tokio::fs::File::open(path).await?;
    let Stored { object, modified } = Stored::new(String::new(), &file.metadata().await?);
    if header(&call.headers, "if-match")
        .is_some_and(|wanted| ![object.etag.trim_matches('"'), "*"].contains(&wanted.trim_matches('"')))
    {
        return Err(Fault::new(
            412,
            "PreconditionFailed",
            "At least one of the pre-conditions you specified did not hold",
        ));
    }
    let asked = header(&call.headers, "range").and_then(|header| range(header, object.size));
    if asked.as_ref().is_some_and(Range::is_empty) {
        return Err(Fault::new(416, "InvalidRange", "The requested range is not satisfiable"));
    }
    let Range { start, end } = asked.clone().unwrap_or(0..object.size);
    file.seek(SeekFrom::Start(start)).await?;
    let modified = DateTime::from_timestamp(modified as i64, 0).unwrap_or_default().format("%a, %d %b %Y %T GMT");
    let headers = [
        ("etag", object.etag),
        ("last-modified", modified.to_string()),
        ("content-length", (end - start).to_string()),
        ("content-type", "binary/octet-stream".to_owned()),
        ("accept-ranges", "bytes".to_owned()),
    ];
    let body = Body::from_stream(ReaderStream::with_capacity(file.take(end - start), 256 << 10));
    let part = asked.map(|_| [("content-range", format!("bytes {start}-{}/{}", end - 1, object.size))]);
    Ok((if part.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK }, headers, part, body).into_response())
}

pub(super) async fn delete_several(call: Call, body: Body) -> Result<Response, Fault> {
    let keys = read_list(body, "Object", ["Key"]).await?;
    call.run(move |call| {
        let delete = |[key]: &[String; 1]| {
            call.store.delete(&call.bucket, key).map(|()| format!("<Deleted>{}</Deleted>", element("Key", key)))
        };
        Ok(xml_reply("DeleteResult", &keys.iter().map(delete).collect::<Result<String, _>>()?))
    })
    .await
}
