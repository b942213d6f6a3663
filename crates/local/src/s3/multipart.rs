//! An open upload is a folder with a file for each part, and one that has `bucket/key`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use axum::body::Body;
use axum::response::{IntoResponse, Response};

use super::listing::described;
use super::receive::receive;
use super::stored::Stored;
use super::{Call, no_content, read_list};
use crate::protocol::{Fault, element, iso_time, xml_reply};

const TARGET_FILE: &str = "target";
const MIN_PART_BYTES: u64 = 5 << 20;
const MAX_PARTS: u32 = 10_000;

impl Call {
    fn target(&self) -> String {
        format!("{}/{}", self.bucket, self.key)
    }

    fn named(&self) -> String {
        element("Bucket", &self.bucket) + &element("Key", &self.key)
    }

    fn upload(&self) -> Result<PathBuf, Fault> {
        let id = Some(self.parameter("uploadId")).filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let is_for_this_key =
            |folder: &PathBuf| fs::read_to_string(folder.join(TARGET_FILE)).is_ok_and(|it| it == self.target());
        let folder = id.map(|id| self.store.uploads.join(id)).filter(is_for_this_key);
        folder.ok_or_else(|| Fault::new(404, "NoSuchUpload", "The specified upload does not exist."))
    }
}

fn parts(upload: &Path) -> io::Result<BTreeMap<u32, Stored>> {
    let part = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.parse().ok()?, Stored::new(String::new(), &entry.metadata().ok()?)))
    };
    Ok(fs::read_dir(upload)?.flatten().filter_map(part).collect())
}

pub(super) fn begin(call: &Call) -> Result<Response, Fault> {
    call.store.path(&call.bucket, &call.key)?;
    let id = format!("{:032x}", fastrand::u128(..));
    let folder = call.store.uploads.join(&id);
    fs::create_dir(&folder).and_then(|()| fs::write(folder.join(TARGET_FILE), call.target()))?;
    Ok(xml_reply("InitiateMultipartUploadResult", &(call.named() + &element("UploadId", id))))
}

pub(super) async fn put_part(call: Call, body: Body) -> Result<Response, Fault> {
    let file = receive(&call, body).await?;
    let number = call.parameter("partNumber").parse().ok().filter(|number| (1..=MAX_PARTS).contains(number));
    let number = number
        .ok_or_else(|| Fault::new(400, "InvalidArgument", "Part number must be an integer between 1 and 10000"))?;
    let part = Stored::new(String::new(), &file.metadata()?);
    file.persist(call.upload()?.join(number.to_string())).map_err(io::Error::from)?;
    Ok([("etag", part.object.etag)].into_response())
}

pub(super) fn list_parts(call: &Call) -> Result<Response, Fault> {
    let part =
        |(number, part): (u32, Stored)| format!("<Part>{}{}</Part>", element("PartNumber", number), described(&part));
    let listed = String::from_iter(parts(&call.upload()?)?.into_iter().map(part));
    Ok(xml_reply("ListPartsResult", &(call.named() + &element("IsTruncated", false) + &listed)))
}

pub(super) fn list_uploads(call: &Call) -> Result<Response, Fault> {
    call.store.bucket(&call.bucket)?;
    let upload = |entry: fs::DirEntry| {
        let path = entry.path().join(TARGET_FILE);
        let (target, began) = (fs::read_to_string(&path).ok()?, iso_time(path.metadata().ok()?.mtime() as f64));
        let key = target.strip_prefix(&call.target()).filter(|key| key.starts_with(call.parameter("prefix")))?;
        let fields =
            element("Key", key) + &element("Initiated", began) + &element("UploadId", entry.file_name().display());
        Some(format!("<Upload>{fields}</Upload>"))
    };
    let mut listed = Vec::from_iter(fs::read_dir(&call.store.uploads)?.flatten().filter_map(upload));
    listed.sort();
    let content = element("Bucket", &call.bucket) + &element("IsTruncated", false) + &listed.concat();
    Ok(xml_reply("ListMultipartUploadsResult", &content))
}

pub(super) async fn finish(call: Call, body: Body) -> Result<Response, Fault> {
    let listed = read_list(body, "Part", ["PartNumber", "ETag"]).await?;
    call.run(move |call| {
        let upload = call.upload()?;
        let mut whole = call.store.temporary()?;
        for number in check(&listed, &parts(&upload)?)? {
            io::copy(&mut File::open(upload.join(number.to_string()))?, whole.as_file_mut())?;
        }
        let stored = call.store.put(&call.bucket, &call.key, whole.into_temp_path())?;
        fs::remove_dir_all(upload)?;
        Ok(xml_reply("CompleteMultipartUploadResult", &(call.named() + &element("ETag", stored.object.etag))))
    })
    .await
}

fn check(listed: &[[String; 2]], there: &BTreeMap<u32, Stored>) -> Result<Vec<u32>, Fault> {
    let find = |[number, etag]: &[String; 2]| {
        there
            .get_key_value(&number.parse().ok()?)
            .filter(|(_, part)| part.object.etag.trim_matches('"') == etag.trim_matches('"'))
    };
    match listed.iter().map(find).collect::<Option<Vec<_>>>().as_deref() {
        None | Some([]) => {
            Err(Fault::new(400, "InvalidPart", "One or more of the specified parts could not be found."))
        }
        Some(found) if !found.is_sorted_by(|a, b| a.0 < b.0) => {
            Err(Fault::new(400, "InvalidPartOrder", "The list of parts was not in ascending order."))
        }
        Some([earlier @ .., _]) if earlier.iter().any(|(_, part)| part.object.size < MIN_PART_BYTES) => {
            Err(Fault::new(400, "EntityTooSmall", "Every part but the last must have 5 MiB."))
        }
        Some(found) => Ok(found.iter().map(|(number, _)| **number).collect()),
    }
}

pub(super) fn abort(call: &Call) -> Result<Response, Fault> {
    Ok(fs::remove_dir_all(call.upload()?).map(no_content)?)
}
