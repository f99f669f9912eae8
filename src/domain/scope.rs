//! What a key may do.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    /// Read the project's models, sets, jobs and results.
    Read,
    /// Upload, start and cancel jobs, and delete.
    Write,
    /// Manage the project's keys, webhooks and resident models, and read its audit log.
    Admin,
    /// Manage all projects, and read the metrics.
    Operator,
}
