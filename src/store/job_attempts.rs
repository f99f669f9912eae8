//! Jobs as workers see them. Every write is fenced by the attempt's number, so that a worker
//! which was given up for dead cannot overwrite its successor.

use sqlx::types::Json;
use uuid::Uuid;

use super::{Pins, Project, Store, queue};
use crate::domain::{Artifact, Error, JobStatus, Result};

/// One worker's turn at one job.
#[derive(Clone)]
pub struct Attempt {
    pub project: Project,
    pub job: Uuid,
    pub number: i32,
}

pub struct Claim {
    pub attempt: Attempt,
    pub request: String,
    pub pins: Pins,
    /// Earlier attempts that ended without a word.
    pub crashes: i32,
    pub cancel_requested: bool,
}

pub enum Ending {
    Succeeded { result: String, artifacts: Vec<Artifact> },
    Failed(Error),
    Cancelled,
}

impl Store {
    /// Starts a new attempt, unless the job is done or gone.
    pub async fn claim(&self, job: Uuid) -> Result<Option<Claim>> {
        let sql = "UPDATE jobs SET attempts = attempts + 1, crashes = crashes + (status = 'running')::int, status = 'running',
                       phase = 'starting', fraction = 0, started_at = coalesce(started_at, now())
                   WHERE id = $1 AND status IN ('queued', 'running')
                   RETURNING project_id, attempts, request::text, pins, crashes, cancel_requested";
        let row: Option<(Uuid, i32, String, Json<Pins>, i32, bool)> =
            sqlx::query_as(sql).bind(job).fetch_optional(&self.pool).await?;
        Ok(row.map(|(project, number, request, pins, crashes, cancel_requested)| Claim {
            attempt: Attempt { project: self.project(project), job, number },
            request,
            pins: pins.0,
            crashes,
            cancel_requested,
        }))
    }
}

macro_rules! fenced {
    ($set:literal, $rest:literal) => {
        concat!("UPDATE jobs SET ", $set, " WHERE id = $1 AND attempts = $2 AND status = 'running' ", $rest)
    };
}

impl Attempt {
    /// Records progress, and says whether to go on: not if the job was cancelled or taken over.
    pub async fn report(&self, phase: &str, fraction: f64) -> Result<bool> {
        let query = sqlx::query_scalar(fenced!("phase = $3, fraction = $4", "RETURNING NOT cancel_requested"));
        Ok(query
            .bind(self.job)
            .bind(self.number)
            .bind(phase)
            .bind(fraction)
            .fetch_optional(&self.project.pool)
            .await?
            .unwrap_or(false))
    }

    /// Records what a name stands for, for later attempts.
    pub async fn pin(&self, name: &str, value: &str) -> Result<()> {
        let query = sqlx::query(fenced!("pins = pins || jsonb_build_object($3::text, $4::text)", ""));
        query.bind(self.job).bind(self.number).bind(name).bind(value).execute(&self.project.pool).await?;
        Ok(())
    }

    /// Spares a stored thing from deletion until the job is done.
    pub async fn hold(&self, input: &str) -> Result<()> {
        let query = sqlx::query(fenced!("inputs = array_append(inputs, $3)", "AND $3 <> ALL(inputs)"));
        query.bind(self.job).bind(self.number).bind(input).execute(&self.project.pool).await?;
        Ok(())
    }

    /// Whether this attempt was still the job's own.
    pub async fn finish(&self, ending: &Ending) -> Result<bool> {
        let (status, result, error, artifacts) = match ending {
            Ending::Succeeded { result, artifacts } => (JobStatus::Succeeded, Some(result), None, artifacts.as_slice()),
            Ending::Failed(error) => (JobStatus::Failed, None, Some(serde_json::to_string(error)?), &[][..]),
            Ending::Cancelled => (JobStatus::Cancelled, None, None, &[][..]),
        };
        let mut transaction = self.project.pool.begin().await?;
        let sql = fenced!(
            "status = $3, phase = $3, result = $4::json, error = $5::json, finished_at = now(),
             fraction = CASE $3 WHEN 'succeeded' THEN 1 ELSE fraction END",
            ""
        );
        let query = sqlx::query(sql).bind(self.job).bind(self.number).bind(status.to_string()).bind(result).bind(error);
        if query.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        for artifact in artifacts {
            let query = sqlx::query("INSERT INTO artifacts (project_id, job_id, name, data) VALUES ($1, $2, $3, $4)");
            query
                .bind(self.project.id)
                .bind(self.job)
                .bind(&artifact.name)
                .bind(&artifact.bytes)
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        Ok(true)
    }

    /// Puts the job back in the queue. It does not count as a crash.
    pub async fn hand_back(&self) -> Result<()> {
        let mut transaction = self.project.pool.begin().await?;
        let query =
            sqlx::query_as(fenced!("status = 'queued', phase = 'queued', fraction = 0", "RETURNING kind, lane"));
        let row: Option<(String, String)> =
            query.bind(self.job).bind(self.number).fetch_optional(&mut *transaction).await?;
        if let Some((kind, lane)) = row {
            queue::enqueue(&self.project.pool, &mut transaction, self.job, &kind, &lane).await?;
        }
        Ok(transaction.commit().await?)
    }
}
