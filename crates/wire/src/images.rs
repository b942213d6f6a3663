//! Pictures in a body: by URL, or in base64.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use tailrace_core::{Error, ErrorKind, ImageSource, MAX_IMAGE_BYTES, Message};

use crate::fields::wrong;

const MAX_URL_BYTES: usize = 16 << 10;
const WITH_ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub(crate) fn from_url(url: &str) -> Result<ImageSource, Error> {
    let url = url.trim();
    let (scheme, rest) = url.split_once(':').unwrap_or_default();
    if scheme.eq_ignore_ascii_case("data") {
        // The media type is not read, since the file's own bytes tell its format.
        match rest.split_once(',').filter(|(media_type, _)| media_type.to_ascii_lowercase().ends_with(";base64")) {
            Some((_, encoded)) => from_base64(encoded),
            None => Err(Error::invalid("an image's data: URL must look like data:image/png;base64,...")),
        }
    } else if !["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
        Err(wrong("image_url", "a URL that starts with data:, http:// or https://", &url.into()))
    } else if url.len() > MAX_URL_BYTES {
        Err(Error::invalid(format!("an image's URL may have at most {MAX_URL_BYTES} bytes; got {}", url.len())))
    } else {
        Ok(ImageSource::Url(url.to_owned()))
    }
}

pub(crate) fn from_base64(encoded: &str) -> Result<ImageSource, Error> {
    // The `base64` command wraps its lines.
    let encoded = Vec::from_iter(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()));
    if encoded.len() > MAX_IMAGE_BYTES.div_ceil(3) * 4 {
        let message = format!("an image is over the limit of {} MiB; scale it down", MAX_IMAGE_BYTES >> 20);
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    let bytes = WITH_ANY_PADDING.decode(encoded);
    let bytes = bytes.map_err(|error| Error::invalid(format!("an image is not valid base64: {error}")))?;
    Ok(ImageSource::Bytes(bytes.into()))
}

/// As in a media type.
pub(crate) fn format_of(file: &[u8]) -> &'static str {
    match file {
        [0xff, 0xd8, ..] => "jpeg",
        [b'G', b'I', b'F', ..] => "gif",
        [b'R', b'I', b'F', b'F', ..] => "webp",
        _ => "png",
    }
}

pub(crate) enum Part<'a> {
    Text(&'a str),
    Image(&'a ImageSource),
}

/// A message's texts and images, in their order. No text is empty.
pub(crate) fn parts(Message { content, images, .. }: &Message) -> Vec<Part<'_>> {
    let (mut parts, mut written) = (Vec::new(), 0);
    for image in images {
        let end = content.floor_char_boundary(image.offset).max(written);
        parts.extend([Part::Text(&content[written..end]), Part::Image(&image.source)]);
        written = end;
    }
    parts.push(Part::Text(&content[written..]));
    parts.retain(|part| !matches!(part, Part::Text("")));
    parts
}
