//! AWS's event stream: `total length | headers length | prelude CRC | headers | payload | message CRC`.
//!
//! Frames are read where they lie. With `aws-smithy-eventstream`, which copies each header, `bench/run streams` decodes
//! 0.55 times as many events a second. Its buffer also waits for any length that a damaged prelude claims.

use std::borrow::Cow;

use serde_json::Value;

use super::DecodeError;
use crate::converse::shapes::EVENT_TYPES;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// These two are botocore's.
const MAX_HEADER_BYTES: usize = 128 << 10;
const MAX_PAYLOAD_BYTES: usize = 24 << 20;
const STRING: u8 = 7;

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

/// Takes a header's name, type and value from the front of `block`.
fn header<'a>(block: &mut &'a [u8]) -> Option<(&'a [u8], u8, &'a [u8])> {
    let name_len = *block.split_off_first()?;
    let (name, &kind) = (block.split_off(..name_len.into())?, block.split_off_first()?);
    let len = match kind {
        0 | 1 => 0,
        2..=5 => 1 << (kind - 2),
        6 | STRING => u16::from_be_bytes(*block.split_off(..2)?.as_array()?).into(),
        8 => 8,
        9 => 16,
        _ => return None,
    };
    Some((name, kind, block.split_off(..len)?))
}

/// The part that a frame carries, if it does.
fn open(frame: &[u8]) -> Result<Option<Cow<'_, [u8]>>, DecodeError> {
    let (checked, checksum) = frame.split_at(frame.len() - CHECKSUM);
    if crc32fast::hash(checked) != word(checksum, 0) {
        return Err(DecodeError::MessageChecksum);
    }
    let (mut block, payload) = checked[PRELUDE..].split_at(word(frame, 4) as usize);
    let [mut message_type, mut name, mut said]: [&[u8]; 3] = Default::default();
    while !block.is_empty() {
        match header(&mut block).ok_or(DecodeError::BadHeader)? {
            (b":message-type", STRING, value) => message_type = value,
            (b":event-type" | b":exception-type" | b":error-code", STRING, value) => name = value,
            (b":error-message", STRING, value) => said = value,
            _ => {}
        }
    }
    let json = || serde_json::from_slice::<Value>(payload).unwrap_or_default();
    match (message_type, name) {
        (b"exception" | b"error", _) => {
            let (body, text) = (json(), |bytes| String::from_utf8_lossy(bytes).into_owned());
            let field = |key: &str| body[key].as_str().map(str::to_owned);
            let message = field("Message").or_else(|| field("message")).unwrap_or_else(|| text(said));
            Err(DecodeError::Exception { name: text(name), message, code: field("ErrorCode") })
        }
        (_, b"PayloadPart") => Ok(Some(payload.into())),
        (_, b"chunk") => {
            let bytes = json()["bytes"].as_str().and_then(|text| aws_smithy_types::base64::decode(text).ok());
            bytes.map(|bytes| Some(bytes.into())).ok_or(DecodeError::Malformed)
        }
        // The payload does not say which of Converse's events it is, so its name goes with it.
        _ if EVENT_TYPES.iter().any(|known| known.as_bytes() == name) => {
            Ok(Some([b"{\"", name, b"\":", payload, b"}\n"].concat().into()))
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

    fn headers(frame: &[u8]) -> Value {
        let mut block = &frame[PRELUDE..][..word(frame, 4) as usize];
        let described = std::iter::from_fn(|| header(&mut block)).map(|(name, kind, value)| {
            let value = match kind {
                0 | 1 => json!(kind == 0),
                6 | 9 => json!(hex(value)),
                STRING => json!(str::from_utf8(value).unwrap()),
                _ => json!(value[1..].iter().fold(i64::from(value[0] as i8), |sum, &byte| sum << 8 | i64::from(byte))),
            };
            json!({"name": str::from_utf8(name).unwrap(), "type": kind, "value": value})
        });
        described.collect()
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
            if let Some(listed) = expected.as_object_mut().unwrap().remove("headers") {
                assert_eq!(headers(&body), listed);
            }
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
