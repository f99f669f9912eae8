//! The kinds and states of jobs.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString};
use utoipa::ToSchema;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobKind {
    Model,
    Attribution,
    Discovery,
    Sweep,
    Projection,
    Spectral,
    Comparison,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

/// For the columns that hold them as text.
macro_rules! from_text {
    ($($type:ty),+) => {$(
        impl TryFrom<String> for $type {
            type Error = strum::ParseError;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
    )+};
}
from_text!(JobKind, JobStatus, Lane);

impl JobStatus {
    pub fn is_done(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// A worker has room for jobs of each lane, so that long work never queues ahead of short work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, EnumIter, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Lane {
    Quick,
    Audit,
    Research,
}

/// `quick` reads weights only. `full` also runs the models.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Depth {
    Quick,
    #[default]
    Full,
}

impl Depth {
    pub fn lane(self) -> Lane {
        match self {
            Self::Quick => Lane::Quick,
            Self::Full => Lane::Audit,
        }
    }
}

/// A file that a job makes beside its result.
#[derive(Clone, Debug)]
pub struct Artifact {
    pub name: String,
    pub bytes: Vec<u8>,
}
