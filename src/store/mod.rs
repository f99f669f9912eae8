//! Everything that is kept: Postgres rows, blobs, and the embedded cluster.

mod audit_log;
mod backup;
mod blobs;
mod cache;
mod contents;
mod datasets;
mod descents;
mod drafts;
pub mod embedded;
mod events;
mod job_attempts;
mod jobs;
mod keys;
mod models;
mod notices;
mod projects;
mod queue;
mod resumable;
mod retention;
mod uploads;
mod webhooks;
mod workers;

use std::time::Duration;

use serde::Deserialize;
use sqlx::{
    ConnectOptions, Connection, PgPool,
    migrate::{MigrateError, Migrator},
    postgres::{PgConnectOptions, PgPoolOptions},
};
use uuid::Uuid;

pub use self::{
    audit_log::{Act, AuditEntry},
    blobs::Blobs,
    cache::{Cache, Local},
    contents::Content,
    datasets::{DatasetRow, NewDataset},
    descents::Descent,
    drafts::Draft,
    events::EventRow,
    job_attempts::{Attempt, Ending},
    jobs::{JobFilter, JobRow, NewJob, Pins, Sent},
    keys::{KeyRow, OWN_KEYS, new_key},
    models::ModelRow,
    notices::{Notices, RECHECK},
    projects::{Project, ProjectRow},
    queue::{Claim, Claimed, Offer},
    resumable::Resumable,
    retention::Retention,
    uploads::{StoredFile, UploadFiles, UploadRow},
    webhooks::{Delivery, Due, Webhook, WebhookEvent},
    workers::{DEAD_AFTER, LaneLoad, Orders, Resident, WorkerRow, WorkerStatus, tag},
};
use crate::domain::{Code, Error, Result};

static MIGRATIONS: Migrator = sqlx::migrate!();

/// Every table whose rows belong to projects, each after those that it refers to. Backups and the deletion of a project go by it.
pub const TABLES: [&str; 21] = [
    "projects",
    "api_keys",
    "audit_log",
    "blobs",
    "uploads",
    "resumable_uploads",
    "resumable_parts",
    "contents",
    "copies",
    "models",
    "pinned_models",
    "fingerprints",
    "derivations",
    "file_hashes",
    "datasets",
    "jobs",
    "artifacts",
    "descents",
    "job_events",
    "webhooks",
    "deliveries",
];

#[derive(Clone)]
pub struct Store {
    pub pool: PgPool,
    pub blobs: Blobs,
}

/// One page of a list, newest first.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Page {
    /// The id of the last item of the page before.
    pub after: Option<Uuid>,
    pub limit: i64,
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let class = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
        let lost = matches!(
            error,
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed
        );
        match class.as_ref() {
            "53100" => Code::StorageFull.because("the database's disk is full; free some space and try again"),
            class if lost || ["08", "25", "40", "53", "57"].iter().any(|prefix| class.starts_with(prefix)) => {
                Code::Unavailable.because(format!("the database is not answering ({error}); try again shortly"))
            }
            _ => Self::internal(format!("a database query failed: {error}")),
        }
    }
}

/// For columns that hold a domain type as text.
fn parsed<T: std::str::FromStr<Err: std::fmt::Display>>(text: String) -> Result<T> {
    text.parse().map_err(|error| Error::internal(format!("the stored value {text:?} cannot be read: {error}")))
}

impl Store {
    pub async fn connect(database: PgConnectOptions, blobs: Blobs) -> Result<Self> {
        // Statements are not logged, since they carry users' text.
        let database = database.disable_statement_logging();
        let unusable = |error| Code::InvalidSettings.because(format!("the database cannot be used: {error}"));
        // A pool would retry in silence and then report only a timeout.
        drop(database.connect().await.map_err(unusable)?);
        let pool = PgPoolOptions::new()
            .max_connections(20)
            .acquire_timeout(Duration::from_secs(10))
            // Only a connection that has lain idle is pinged, since a ping doubles the cost of a poll.
            .test_before_acquire(false)
            // A paused process must not keep the rows of a job locked against those who would take it over.
            .after_connect(|connection, _| {
                Box::pin(async move {
                    sqlx::query("SET idle_in_transaction_session_timeout = '10s'").execute(connection).await.map(drop)
                })
            })
            .before_acquire(|connection, state| {
                Box::pin(
                    async move { Ok(state.idle_for < Duration::from_millis(250) || connection.ping().await.is_ok()) },
                )
            })
            .connect_lazy_with(database);
        Ok(Self { pool, blobs })
    }

    /// Brings the schema up to date. Processes that start together take turns.
    pub async fn migrate(&self) -> Result<()> {
        MIGRATIONS.run(&self.pool).await.map_err(unmigrated)
    }

    pub async fn ping(&self) -> Result<()> {
        sqlx::query("SELECT 1").execute(&self.pool).await?;
        Ok(())
    }
}

fn unmigrated(error: MigrateError) -> Error {
    Code::InvalidSettings.because(format!("the database's schema cannot be brought up to date: {error}"))
}
