//! From a request's body to a temporary file.

use std::io::{self, ErrorKind};

use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::TryStreamExt;
use tempfile::TempPath;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio_util::io::StreamReader;

use super::Call;
use crate::headers::header;
use crate::protocol::Fault;

/// S3's own, for one object or part.
const MAX_BYTES: u64 = 5 << 30;
const MAX_LINE_BYTES: u64 = 4096;
const CRC32: &str = "x-amz-checksum-crc32";

struct Sink {
    file: BufWriter<tokio::fs::File>,
    checksum: crc32fast::Hasher,
    len: u64,
}

impl Sink {
    async fn take_all(&mut self, mut input: impl AsyncBufRead + Unpin) -> io::Result<()> {
        while self.len <= MAX_BYTES
            && let bytes @ [_, ..] = input.fill_buf().await?
        {
            self.checksum.update(bytes);
            self.file.write_all(bytes).await?;
            let len = bytes.len();
            self.len += len as u64;
            input.consume(len);
        }
        Ok(())
    }

    /// Each chunk follows its length, and trailers follow the empty one. Returns the checksum among those.
    async fn take_chunks(&mut self, mut input: impl AsyncBufRead + Unpin) -> io::Result<Option<String>> {
        while self.len <= MAX_BYTES {
            let line = read_line(&mut input).await?.ok_or(ErrorKind::UnexpectedEof)?;
            let size = line.split(';').next().and_then(|size| u64::from_str_radix(size, 16).ok());
            match size.ok_or(ErrorKind::InvalidData)? {
                0 => break,
                size => self.take_all((&mut input).take(size)).await?,
            }
            read_line(&mut input).await?;
        }
        let mut checksum = None;
        while self.len <= MAX_BYTES
            && let Some(line) = read_line(&mut input).await?
        {
            checksum = checksum
                .or(line.split_once(':').filter(|(name, _)| *name == CRC32).map(|(_, it)| it.trim().to_owned()));
        }
        Ok(checksum)
    }
}

async fn read_line(input: impl AsyncBufRead + Unpin) -> io::Result<Option<String>> {
    let mut line = String::new();
    Ok((input.take(MAX_LINE_BYTES).read_line(&mut line).await? > 0).then(|| line.trim_end().to_owned()))
}

pub(super) async fn receive(call: &Call, body: Body) -> Result<TempPath, Fault> {
    let (file, path) = call.store.temporary()?.into_parts();
    let mut sink =
        Sink { file: BufWriter::with_capacity(1 << 20, file.into()), checksum: crc32fast::Hasher::new(), len: 0 };
    let input = StreamReader::new(body.into_data_stream().map_err(|_| io::Error::from(ErrorKind::UnexpectedEof)));
    let header = |name| header(&call.headers, name);
    let is_chunked = header("x-amz-content-sha256").is_some_and(|it| it.starts_with("STREAMING"))
        || header("content-encoding").is_some_and(|it| it.contains("aws-chunked"));
    let trailer = if is_chunked { sink.take_chunks(input).await } else { sink.take_all(input).await.map(|()| None) };
    let incomplete = || Fault::new(400, "IncompleteBody", "The body is not as long as its headers say.");
    let trailer = trailer.map_err(|error| if error.raw_os_error().is_some() { error.into() } else { incomplete() })?;
    sink.file.flush().await?;
    let checksum = BASE64_STANDARD.encode(sink.checksum.finalize().to_be_bytes());
    if sink.len > MAX_BYTES {
        Err(Fault::new(400, "EntityTooLarge", "An object or a part may have 5 GiB."))
    } else if header("x-amz-decoded-content-length").is_some_and(|len| len.parse() != Ok(sink.len)) {
        Err(incomplete())
    } else if trailer.as_deref().or(header(CRC32)).is_some_and(|claimed| claimed != checksum) {
        Err(Fault::new(400, "BadDigest", "The CRC32 you specified did not match the calculated checksum."))
    } else {
        Ok(path)
    }
}
