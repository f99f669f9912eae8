//! Jobs as workers see them. Every write is fenced by the attempt's number, so that a worker
//! which was given up for dead cannot overwrite its successor.

use std::time::Duration;

use uuid::Uuid;

use super::Project;
use crate::domain::{Artifact, Digest, Error, JobStatus, Result};

/// One worker's turn at one job.
#[derive(Clone)]
pub struct Attempt {
    pub project: Project,
    pub job: Uuid,
    pub number: i32,
}

pub enum Ending {
    /// `memo` is a hash of all that the result depends on, if another job may share it.
    Succeeded {
        result: String,
        artifacts: Vec<Artifact>,
        memo: Option<Digest>,
    },
    /// With the result of this earlier job.
    Repeated(Uuid),
    Failed(Error),
    Cancelled,
    /// To the queue. It does not count as a crash, but with a `wait` it counts as a setback.
    HandedBack {
        wait: Option<Duration>,
    },
}

impl Ending {
    pub fn status(&self) -> JobStatus {
        match self {
            Self::Succeeded { .. } | Self::Repeated(_) => JobStatus::Succeeded,
            Self::Failed(_) => JobStatus::Failed,
            Self::Cancelled => JobStatus::Cancelled,
            Self::HandedBack { .. } => JobStatus::Queued,
        }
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
        let query = sqlx::query_scalar(fenced!(
            "phase = $3, fraction = $4, heard_at = now()",
            "RETURNING NOT cancel_requested"
        ));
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
        let (mut result, mut error, mut files, mut hash) = (None, None, &[][..], None);
        match ending {
            Ending::Succeeded { result: json, artifacts, memo } => {
                (result, files, hash) = (Some(json), artifacts, memo.map(|memo| memo.hex()))
            }
            Ending::Repeated(earlier) => return self.share(*earlier).await,
            Ending::Failed(cause) => error = Some(serde_json::to_string(cause)?),
            Ending::Cancelled => {}
            Ending::HandedBack { wait } => return self.hand_back(*wait).await,
        }
        let mut transaction = self.project.pool.begin().await?;
        let sql = fenced!(
            "status = $3, phase = $3, result = $4::json, error = $5::json, memo = $6, finished_at = now(),
             fraction = CASE $3 WHEN 'succeeded' THEN 1 ELSE fraction END",
            ""
        );
        let query = sqlx::query(sql).bind(self.job).bind(self.number).bind(ending.status().to_string());
        let query = query.bind(result).bind(error).bind(hash);
        if query.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        for artifact in files {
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

    async fn share(&self, earlier: Uuid) -> Result<bool> {
        let sql = fenced!(
            "status = 'succeeded', phase = 'succeeded', fraction = 1, finished_at = now(), memo = hash, repeats = author, shares = holder
             FROM (SELECT e.memo AS hash, coalesce(e.repeats, e.id) AS author, h.id AS holder
                   FROM jobs e JOIN jobs h ON h.id = coalesce(e.shares, e.id) WHERE e.id = $3 FOR KEY SHARE OF h) earlier",
            ""
        );
        let shared =
            sqlx::query(sql).bind(self.job).bind(self.number).bind(earlier).execute(&self.project.pool).await?;
        // If that job has just been deleted, this one must be run after all.
        if shared.rows_affected() > 0 { Ok(true) } else { self.hand_back(None).await }
    }

    async fn hand_back(&self, wait: Option<Duration>) -> Result<bool> {
        let sql = fenced!(
            "status = CASE WHEN cancel_requested THEN 'cancelled' ELSE 'queued' END,
             phase = CASE WHEN cancel_requested THEN 'cancelled' ELSE 'queued' END,
             finished_at = CASE WHEN cancel_requested THEN now() END,
             fraction = 0, setbacks = setbacks + ($3 IS NOT NULL)::int, not_before = now() + coalesce($3, '0 s')",
            ""
        );
        Ok(sqlx::query(sql)
            .bind(self.job)
            .bind(self.number)
            .bind(wait)
            .execute(&self.project.pool)
            .await?
            .rows_affected()
            > 0)
    }
}
