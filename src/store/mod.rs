//! Everything that is kept: Postgres rows, blobs, and the embedded cluster.

mod blobs;
mod contents;
mod datasets;
pub mod embedded;
mod job_attempts;
mod jobs;
mod keys;
mod models;
mod notices;
mod queue;
mod uploads;
mod workers;

use std::{path::Path, time::Duration};

use serde::Deserialize;
use sqlx::{
    ConnectOptions, Connection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use uuid::Uuid;

pub use self::{
    blobs::Blobs,
    contents::Content,
    datasets::{DatasetRow, NewDataset},
    job_attempts::{Attempt, Ending},
    jobs::{JobFilter, JobRow, NewJob, Pins, Sent},
    keys::new_key,
    models::ModelRow,
    notices::{Notices, RECHECK},
    queue::{Claim, Claimed},
    uploads::{StoredFile, UploadFiles, UploadRow},
    workers::{DEAD_AFTER, LaneLoad, Orders, Resident, WorkerRow, WorkerStatus, tag},
};
use crate::domain::{Code, Error, Result, Seed};

#[derive(Clone)]
pub struct Store {
    pub pool: PgPool,
    blobs: Blobs,
}

/// The store as one project sees it. All of a project's rows are reached through this.
#[derive(Clone)]
pub struct Project {
    pub id: Uuid,
    pool: PgPool,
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
            class if lost || ["08", "40", "53", "57"].iter().any(|prefix| class.starts_with(prefix)) => {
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
    /// Connects, and brings the schema up to date.
    pub async fn open(database: PgConnectOptions, blob_folder: &Path) -> Result<Self> {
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
            .before_acquire(|connection, state| {
                Box::pin(
                    async move { Ok(state.idle_for < Duration::from_millis(250) || connection.ping().await.is_ok()) },
                )
            })
            .connect_lazy_with(database);
        let unmigrated = |error| {
            Code::InvalidSettings.because(format!("the database's schema cannot be brought up to date: {error}"))
        };
        sqlx::migrate!().run(&pool).await.map_err(unmigrated)?;
        Ok(Self { pool, blobs: Blobs::local(blob_folder)? })
    }

    pub fn project(&self, id: Uuid) -> Project {
        Project { id, pool: self.pool.clone(), blobs: self.blobs.clone() }
    }

    /// The project that the admin key belongs to, made with its secrets on first use.
    pub async fn default_project(&self) -> Result<Project> {
        let sql = "INSERT INTO projects (project_id, name, sampling_seed, signing_key) VALUES ($1, 'default', $2, $3)
                   ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING project_id";
        let (seed, signing_key): ([u8; 32], [u8; 32]) = rand::random();
        let id =
            sqlx::query_scalar(sql).bind(Uuid::now_v7()).bind(seed).bind(signing_key).fetch_one(&self.pool).await?;
        Ok(self.project(id))
    }

    pub async fn ping(&self) -> Result<()> {
        sqlx::query("SELECT 1").execute(&self.pool).await?;
        Ok(())
    }
}

impl Project {
    pub async fn signing_key(&self) -> Result<[u8; 32]> {
        let sql = "SELECT signing_key FROM projects WHERE project_id = $1";
        Ok(sqlx::query_scalar(sql).bind(self.id).fetch_one(&self.pool).await?)
    }

    pub async fn seed(&self) -> Result<Seed> {
        let sql = "SELECT sampling_seed FROM projects WHERE project_id = $1";
        Ok(Seed::new(sqlx::query_scalar(sql).bind(self.id).fetch_one(&self.pool).await?))
    }
}
