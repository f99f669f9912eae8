//! What has happened to a job. Triggers record it.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::Project;
use crate::domain::{JobStatus, Result};

#[derive(sqlx::FromRow)]
pub struct EventRow {
    pub number: i32,
    #[sqlx(try_from = "String")]
    pub status: JobStatus,
    pub phase: String,
    pub fraction: f64,
    pub attempts: i32,
    pub at: DateTime<Utc>,
}

impl Project {
    /// Those after a number, and in any case the latest. So there are none only if the job is gone.
    pub async fn events(&self, job: Uuid, after: i32) -> Result<Vec<EventRow>> {
        let sql = "SELECT number, status, phase, fraction, attempts, at FROM job_events WHERE (project_id, job_id) = ($1, $2)
                       AND number > least($3, (SELECT max(number) - 1 FROM job_events WHERE job_id = $2)) ORDER BY number";
        Ok(sqlx::query_as(sql).bind(self.id).bind(job).bind(after).fetch_all(&self.pool).await?)
    }
}
