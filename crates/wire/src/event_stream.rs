//! Writes the frames of AWS's event stream, which SageMaker and Bedrock both use.

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use bytes::Bytes;
use serde_json::Value;

use crate::JSON;

pub const EVENT_STREAM: &str = "application/vnd.amazon.eventstream";

pub(crate) fn event(name: &str, content_type: &str, payload: &[u8]) -> Bytes {
    frame([(":event-type", name), (":content-type", content_type), (":message-type", "event")], payload)
}

/// Ends a stream that has failed. Just closing it would look like success to botocore.
pub(crate) fn exception(name: &str, body: &Value) -> Bytes {
    let headers = [(":exception-type", name), (":content-type", JSON), (":message-type", "exception")];
    frame(headers, body.to_string().as_bytes())
}

fn frame(headers: [(&'static str, &str); 3], payload: &[u8]) -> Bytes {
    let headers = headers.map(|(name, value)| Header::new(name, HeaderValue::String(value.to_owned().into())));
    let (message, mut frame) = (Message::new_from_parts(headers.into(), Bytes::copy_from_slice(payload)), Vec::new());
    write_message_to(&message, &mut frame).expect("the headers and the payload are within the format's limits");
    frame.into()
}
