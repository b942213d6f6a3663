//! Who has sent a request.

use opentelemetry::Context;
use ring::digest::{SHA256, digest};
use tailrace_core::{Error, Request};

use crate::keys::{Key, hex};

/// An extension of each request that has passed the gate.
#[derive(Clone, Default)]
pub(crate) struct Caller {
    /// That of its API key, if the key has one.
    pub name: Option<String>,
    /// Of the files and batches that it may see. It is empty on a server without keys.
    pub owner: String,
    pub request_id: String,
    /// The span that its `traceparent` names.
    pub trace: Context,
    /// It is a line of a batch.
    pub is_background: bool,
}

impl Caller {
    pub fn with_key(key: Option<&Key>) -> Self {
        Self {
            name: key.and_then(|key| key.name.clone()),
            owner: key.map(Key::owner).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Gives a request its caller's turn in the queue, and its caller's prefix cache. The name is hashed into any salt
    /// that the request has, so no salt can reach another caller's cache. A gateway passes that salt on.
    pub fn apply_to(&self, request: &mut Request) -> Result<(), Error> {
        request.is_background = self.is_background;
        let Some(name) = &self.name else { return Ok(()) };
        request.validate()?;
        request.tenant = Some(name.clone());
        request.implied.cache_salt = request.cache_salt.is_none();
        // A name has no line end.
        let both = format!("{name}\n{}", request.cache_salt.as_deref().unwrap_or_default());
        request.cache_salt = Some(hex(digest(&SHA256, both.as_bytes())));
        Ok(())
    }
}
