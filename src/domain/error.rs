//! The one error type: a stable code, and a sentence that names the cause and the remedy.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for scripts to branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    Unauthorized,
    Forbidden,
    AddressNotAllowed,
    RateLimited,
    QueueFull,
    OffsetMismatch,
    PreconditionFailed,
    UnsupportedMediaType,
    NotFound,
    MethodNotAllowed,
    InvalidRequest,
    InvalidSettings,
    TooLarge,
    IdempotencyMismatch,
    NameTaken,
    InUse,
    NoResult,
    EmptyLibrary,
    BadUpload,
    BadDataset,
    BadSignature,
    ModelNotFound,
    ModelChanged,
    PathNotAllowed,
    MissingFile,
    BadCheckpoint,
    UnsupportedArchitecture,
    UnsupportedFormat,
    NumericalFailure,
    HubGated,
    HubNotFound,
    HubUnavailable,
    Cancelled,
    WorkerCrashed,
    DeviceUnavailable,
    OutOfMemory,
    StorageFull,
    Unavailable,
    Internal,
}

impl Code {
    pub fn because(self, detail: impl Into<String>) -> Error {
        Error { code: self, detail: detail.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[schema(as = Fault)]
#[error("{detail}")]
pub struct Error {
    pub code: Code,
    pub detail: String,
}

impl Error {
    /// Says which thing the error is about.
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        self.code.because(format!("{subject}: {}", self.detail))
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Code::Internal.because(cause.to_string())
    }

    /// Whether the job must stop, whichever of its inputs was being handled.
    pub fn stops_the_job(&self) -> bool {
        matches!(self.code, Code::Cancelled | Code::Unavailable | Code::StorageFull | Code::OutOfMemory)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        match error.downcast::<Error>() {
            Ok(ours) => ours,
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                Code::StorageFull.because("the server's disk is full; free some space and try again")
            }
            Err(error) => Self::internal(error),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(error)
    }
}

/// Returns an error with this code and a formatted detail.
macro_rules! fail {
    ($code:ident, $($detail:tt)+) => {
        return Err($crate::domain::Code::$code.because(format!($($detail)+)).into())
    };
}

/// Fails unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $code:ident, $($detail:tt)+) => {
        match $holds {
            true => {}
            false => $crate::domain::fail!($code, $($detail)+),
        }
    };
}

pub(crate) use {ensure, fail};
