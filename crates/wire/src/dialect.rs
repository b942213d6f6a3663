//! The dialects' names, and how each reports a failure.

use std::fmt;
use std::str::FromStr;

use serde_json::json;
use tailrace_core::{Error, ErrorKind};

use crate::{Reply, openai, tgi};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    #[default]
    Tgi,
    Lmi,
    LmiOutputs,
    JumpStart,
    OpenAi,
    TorchServe,
    Text,
    Labels,
}

const NAMES: [(&str, Dialect); 8] = [
    ("tgi", Dialect::Tgi),
    ("lmi", Dialect::Lmi),
    ("lmi-outputs", Dialect::LmiOutputs),
    ("jumpstart", Dialect::JumpStart),
    ("openai", Dialect::OpenAi),
    ("torchserve", Dialect::TorchServe),
    ("text", Dialect::Text),
    ("labels", Dialect::Labels),
];

impl FromStr for Dialect {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = NAMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(&name.trim().replace('_', "-")));
        let names = || NAMES.map(|(name, _)| name).join(", ");
        found
            .map(|(_, dialect)| dialect)
            .ok_or_else(|| Error::invalid(format!("there is no dialect `{name}`; there are {}", names())))
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES.iter().find(|(_, dialect)| dialect == self).map_or("", |(name, _)| name))
    }
}

impl Dialect {
    /// The reply to a request that failed before its first byte was sent.
    #[doc(hidden)]
    pub fn error(self, error: &Error) -> Reply {
        let is_djl = self.is_djl();
        let status = match error.kind() {
            ErrorKind::Invalid if self == Self::Tgi => 422,
            ErrorKind::Failed | ErrorKind::InvalidOutput if self == Self::Tgi => 424,
            ErrorKind::Invalid | ErrorKind::Failed | ErrorKind::InvalidOutput if is_djl => 424,
            ErrorKind::Overloaded if is_djl || self == Self::TorchServe => 503,
            ErrorKind::Malformed | ErrorKind::Invalid => 400,
            ErrorKind::NotFound => 404,
            ErrorKind::TooLarge => 413,
            ErrorKind::InvalidOutput => 422,
            ErrorKind::Overloaded => 429,
            // The fault lies between a gateway and its far side, not with the caller.
            ErrorKind::Denied | ErrorKind::Broken => 502,
            ErrorKind::Unavailable => 503,
            ErrorKind::TimedOut => 504,
            _ => 500,
        };
        self.error_with_status(error, status)
    }

    fn is_djl(self) -> bool {
        matches!(self, Self::Lmi | Self::LmiOutputs | Self::JumpStart)
    }

    /// For what HTTP itself has a status for, such as a missing key.
    #[doc(hidden)]
    pub fn error_with_status(self, error: &Error, status: u16) -> Reply {
        let body = match self {
            _ if self.is_djl() => json!({"error": error.message(), "code": status}),
            Self::OpenAi => openai::error_body(error, status),
            Self::TorchServe => {
                let exception = match status {
                    404 => "ModelNotFoundException",
                    503 => "ServiceUnavailableException",
                    500.. => "InternalServerException",
                    _ => "BadRequestException",
                };
                json!({"code": status, "type": exception, "message": error.message()})
            }
            _ => tgi::error_body(error),
        };
        Reply::json(status, &body)
    }
}

/// What an endpoint means by an HTTP status.
pub fn kind_of_status(status: u16) -> ErrorKind {
    match status {
        401 | 403 => ErrorKind::Denied,
        404 => ErrorKind::NotFound,
        408 | 504 => ErrorKind::TimedOut,
        413 => ErrorKind::TooLarge,
        429 => ErrorKind::Overloaded,
        400..500 => ErrorKind::Invalid,
        502 | 503 => ErrorKind::Unavailable,
        _ => ErrorKind::Failed,
    }
}
