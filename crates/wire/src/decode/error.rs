use tailrace_core::{Error, ErrorKind};

use super::{MAX_LIST_ITEMS, MAX_RECORD_BYTES};

/// Why a reply ended before its answer did. The text before it stands.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// What the container said, in its own dialect.
    #[error("the endpoint reported an error: {message}")]
    Container { message: String, kind: ErrorKind },
    /// A frame from AWS, such as `ModelStreamError`.
    #[error("{name}{}: {message}", code.as_ref().map(|code| format!(" ({code})")).unwrap_or_default())]
    Exception { name: String, message: String, code: Option<String> },
    #[error("the reply is truncated: it ends before its answer does")]
    Truncated,
    #[error("the reply is malformed: a record is not JSON in UTF-8; for raw text, name the dialect `text`")]
    Malformed,
    #[error("the reply has a record over the limit of {} MiB, or of {MAX_LIST_ITEMS} items in a list", MAX_RECORD_BYTES >> 20)]
    TooLarge,
    /// Something that the reply says, and that would be lost.
    #[error("the reply has {0}, which cannot be passed on")]
    Unsupported(String),
    #[error("a frame's first checksum is wrong: the reply is damaged, or not an event stream")]
    PreludeChecksum,
    #[error("a frame's checksum is wrong: the reply is damaged")]
    MessageChecksum,
    #[error("a frame has an impossible length")]
    BadLength,
    #[error("a frame has a damaged header")]
    BadHeader,
}

impl DecodeError {
    /// The far side's own message, or one word for the fault.
    pub fn summary(&self) -> &str {
        match self {
            Self::Container { message, .. } | Self::Exception { message, .. } => message,
            Self::Truncated => "truncated",
            Self::Malformed => "malformed",
            Self::TooLarge => "too_large",
            Self::Unsupported(_) => "unsupported",
            Self::PreludeChecksum => "prelude_crc",
            Self::MessageChecksum => "message_crc",
            Self::BadLength => "bad_length",
            Self::BadHeader => "bad_header",
        }
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        let of = |kind| Self::new(kind, error.to_string());
        match &error {
            DecodeError::Container { kind, .. } => of(*kind),
            DecodeError::Exception { name, code: Some(code), .. } if code == "ModelInvocationTimeExceeded" => {
                let advice = "SageMaker ends a stream after 8 minutes; ask for fewer tokens, or deploy with --async";
                Self::new(ErrorKind::TimedOut, format!("{error}. {advice}")).with_code(name)
            }
            DecodeError::Exception { name, .. } if name == "throttlingException" => {
                of(ErrorKind::Overloaded).with_code(name)
            }
            DecodeError::Exception { name, .. } => of(ErrorKind::Failed).with_code(name),
            fault => of(ErrorKind::Broken).with_code(fault.summary()),
        }
    }
}
