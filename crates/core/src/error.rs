/// Why a request failed, in words meant for whoever sent it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    code: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The bytes are not a request at all.
    Malformed,
    /// The request is understood and cannot be served as it is.
    Invalid,
    TooLarge,
    NotFound,
    /// The queue is full; the same request may succeed later.
    Overloaded,
    /// The model is not loaded, or no longer running.
    Unavailable,
    /// Generation began and went wrong.
    Failed,
    /// There are no credentials for a remote endpoint, or it does not accept them.
    Denied,
    TimedOut,
    /// A remote endpoint's reply was cut off or damaged.
    Broken,
    /// The finished answer breaks a rule of its schema that a grammar cannot enforce. Another draw may keep to it.
    InvalidOutput,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), code: None }
    }

    #[must_use]
    pub fn with_code(self, code: impl Into<String>) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// For a panic that was caught, or a state that should not be reachable.
    pub fn bug() -> Self {
        Self::new(ErrorKind::Failed, "this request met a bug in Tailrace; others are not affected")
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// The name of a remote failure: AWS's, such as `ModelStreamError`, or ours, such as `truncated`.
    pub fn code(&self) -> Option<&str> {
        self.code.as_deref()
    }
}
