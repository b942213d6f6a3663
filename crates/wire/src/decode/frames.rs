//! AWS's event stream: `total length | headers length | prelude CRC | headers | payload | message CRC`.
//!
//! AWS's library reads each whole frame. Its own buffering would wait for any length that a damaged prelude claims, and
//! its errors do not say what kind they are, so the lengths and checksums are checked here.

use aws_smithy_eventstream::frame::read_message_from;
use bytes::Bytes;
use serde_json::Value;

use super::DecodeError;
use crate::converse::shapes::EVENT_TYPES;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// These two are botocore's.
const MAX_HEADER_BYTES: usize = 128 << 10;
const MAX_PAYLOAD_BYTES: usize = 24 << 20;

/// Takes the parts out of SageMaker's or Bedrock's frames, however those are cut.
#[derive(Default)]
pub(super) struct Frames {
    /// The start of a frame that has not all come.
    partial: Vec<u8>,
}

/// Within the limits, the first byte of a length is not text.
pub(super) fn may_begin_with(byte: u8) -> bool {
    usize::from(byte) <= (MAX_PAYLOAD_BYTES + MAX_HEADER_BYTES) >> 24
}

fn word(bytes: &[u8], at: usize) -> u32 {
    bytes[at..].first_chunk().copied().map_or(0, u32::from_be_bytes)
}

/// The length of the frame that `bytes` begin, or of its prelude while that is not whole.
fn wanted_len(bytes: &[u8]) -> Result<usize, DecodeError> {
    if bytes.len() < PRELUDE {
        return Ok(PRELUDE);
    } else if crc32fast::hash(&bytes[..8]) != word(bytes, 8) {
        return Err(DecodeError::PreludeChecksum);
    }
    let (total, headers) = (word(bytes, 0) as usize, word(bytes, 4) as usize);
    match total.checked_sub(PRELUDE + CHECKSUM).and_then(|rest| rest.checked_sub(headers)) {
        Some(..=MAX_PAYLOAD_BYTES) if headers <= MAX_HEADER_BYTES => Ok(total),
        _ => Err(DecodeError::BadLength),
    }
}

impl Frames {
    /// Calls `part` with each part, until that returns `false`.
    pub fn push(
        &mut self,
        mut input: &[u8],
        mut part: impl FnMut(&[u8]) -> Result<bool, DecodeError>,
    ) -> Result<(), DecodeError> {
        let mut goes_on = true;
        let mut deliver = |frame: &[u8]| open(frame)?.map_or(Ok(true), |payload| part(&payload));
        while goes_on && !input.is_empty() {
            if self.partial.is_empty()
                && let Some((frame, rest)) = input.split_at_checked(wanted_len(input)?)
            {
                (goes_on, input) = (deliver(frame)?, rest);
                continue;
            }
            let (more, rest) = input.split_at(input.len().min(wanted_len(&self.partial)? - self.partial.len()));
            self.partial.extend_from_slice(more);
            input = rest;
            if self.partial.len() == wanted_len(&self.partial)? {
                goes_on = deliver(&self.partial)?;
                self.partial.clear();
            }
        }
        Ok(())
    }

    pub fn finish(&self) -> Result<(), DecodeError> {
        if self.partial.is_empty() { Ok(()) } else { Err(DecodeError::Truncated) }
    }
}

/// The part that a frame carries, if it does.
fn open(frame: &[u8]) -> Result<Option<Bytes>, DecodeError> {
    let (checked, checksum) = frame.split_at(frame.len() - CHECKSUM);
    if crc32fast::hash(checked) != word(checksum, 0) {
        return Err(DecodeError::MessageChecksum);
    }
    let message = read_message_from(frame).map_err(|_| DecodeError::BadHeader)?;
    let [mut message_type, mut name, mut said] = [""; 3];
    for header in message.headers() {
        let Ok(value) = header.value().as_string() else { continue };
        match header.name().as_str() {
            ":message-type" => message_type = value.as_str(),
            ":event-type" | ":exception-type" | ":error-code" => name = value.as_str(),
            ":error-message" => said = value.as_str(),
            _ => {}
        }
    }
    let payload = message.payload();
    let json = || serde_json::from_slice::<Value>(payload).unwrap_or_default();
    match (message_type, name) {
        ("exception" | "error", _) => {
            let body = json();
            let field = |key: &str| body[key].as_str().map(str::to_owned);
            let message = field("Message").or_else(|| field("message")).unwrap_or_else(|| said.to_owned());
            Err(DecodeError::Exception { name: name.to_owned(), message, code: field("ErrorCode") })
        }
        (_, "PayloadPart") => Ok(Some(payload.clone())),
        (_, "chunk") => {
            let bytes = json()["bytes"].as_str().and_then(|text| aws_smithy_types::base64::decode(text).ok());
            bytes.map(|bytes| Some(bytes.into())).ok_or(DecodeError::Malformed)
        }
        // The payload does not say which of Converse's events it is, so its name goes with it.
        _ if EVENT_TYPES.contains(&name) => {
            Ok(Some([b"{\"", name.as_bytes(), b"\":", payload, b"}\n"].concat().into()))
        }
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn hex(bytes: &[u8]) -> String {
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn unhex(text: &Value) -> Vec<u8> {
        let pairs = text.as_str().unwrap().as_bytes().chunks(2);
        pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
    }

    fn outcome(mut body: &[u8], mut cut: impl FnMut() -> usize) -> Value {
        let (mut frames, mut events) = (Frames::default(), Vec::new());
        let mut chunks = std::iter::from_fn(|| (!body.is_empty()).then(|| body.split_off(..cut().min(body.len())))?);
        let keep = |part: &[u8], events: &mut Vec<_>| events.push(json!({"type": "part", "hex": hex(part)}));
        let pushed = chunks.try_for_each(|chunk| {
            frames.push(chunk, |part| {
                keep(part, &mut events);
                Ok(true)
            })
        });
        let mut outcome = json!({"events": events});
        match pushed.and_then(|()| frames.finish()) {
            Ok(()) => {}
            Err(DecodeError::Exception { name, message, code }) => {
                outcome["error"] = json!({"kind": "exception", "type": name, "message": message});
                code.into_iter().for_each(|code| outcome["error"]["code"] = code.into());
            }
            Err(error) => outcome["error"] = json!({"kind": error.summary()}),
        }
        outcome
    }

    #[test]
    fn the_vectors_hold_at_any_cut() {
        let file: Value = serde_json::from_str(include_str!("../../tests/vectors/eventstream.json")).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for vector in file["vectors"].as_array().unwrap() {
            let (body, mut expected) = (unhex(&vector["hex"]), vector["expect"].clone());
            expected.as_object_mut().unwrap().remove("headers");
            for longest in [1, 3, 20, 200, 1 << 30] {
                assert_eq!(outcome(&body, || rng.usize(1..=longest)), expected, "{}", vector["name"]);
            }
            if vector["note"].as_str().unwrap().starts_with("Encoder check") {
                let parts = expected["events"].as_array().unwrap().iter();
                assert_eq!(Vec::from_iter(parts.flat_map(|part| crate::sagemaker::part(&unhex(&part["hex"])))), body);
            }
        }
    }
}
