//! The `image_url` parts of a message, in both directions.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tailrace_core::{Error, ImageSource, Message};

use crate::fields::wrong;
use crate::images::{self, Part};

pub(crate) fn is_image(part: &Value) -> bool {
    part["type"] == "image_url" || part["type"].is_null() && part.get("image_url").is_some()
}

/// Some clients give the URL without the object around it.
pub(super) fn read(part: &Value) -> Result<ImageSource, Error> {
    let given = &part["image_url"];
    let url = given["url"].as_str().or(given.as_str());
    images::from_url(url.ok_or_else(|| wrong("image_url", "an object with a `url`", given))?)
}

/// A message's `content`: its text, or its parts if it has images.
pub(super) fn write_content(message: &Message) -> Value {
    if message.images.is_empty() {
        return message.content.as_str().into();
    }
    let write = |part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(source) => json!({"type": "image_url", "image_url": {"url": url_of(source)}}),
    };
    images::parts(message).into_iter().map(write).collect()
}

fn url_of(source: &ImageSource) -> String {
    match source {
        ImageSource::Url(url) => url.clone(),
        ImageSource::Bytes(file) => format!("data:image/{};base64,{}", images::format_of(file), STANDARD.encode(file)),
    }
}
