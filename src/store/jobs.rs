//! Jobs as their callers see them: submit, read, list, cancel and delete.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use sqlx::{PgConnection, types::Json};
use uuid::Uuid;

use super::{Page, Project};
use crate::domain::{Code, Digest, Error, JobKind, JobStatus, Label, Lane, Result, ensure, fail};

/// The last field of every result that can be shared, and the one that is not: a job that repeats another computes nothing.
const COMPUTED_PROMPTS: &str = "\"computed_prompts\":";

/// What names stood for when a job first resolved them.
pub type Pins = BTreeMap<String, String>;

pub struct NewJob {
    pub kind: JobKind,
    pub lane: Lane,
    pub label: Option<Label>,
    pub request: String,
    pub pins: Pins,
    pub inputs: Vec<String>,
    /// The tag of its main model.
    pub wants: Option<String>,
    pub sent: Sent,
}

/// How a request was sent.
pub struct Sent {
    /// Whether an earlier job's result will not do.
    pub fresh: bool,
    /// The worker of the command that sent it, if that has its own.
    pub owner: Option<Uuid>,
    pub idempotency_key: Option<String>,
    /// Of what the caller sent, to tell a repeat from another request under the same key.
    pub request_hash: Digest,
}

#[derive(sqlx::FromRow)]
pub struct JobRow {
    pub id: Uuid,
    #[sqlx(try_from = "String")]
    pub kind: JobKind,
    pub label: Option<String>,
    #[sqlx(try_from = "String")]
    pub status: JobStatus,
    pub request: String,
    pub phase: String,
    pub fraction: f64,
    pub attempts: i32,
    pub repeats: Option<Uuid>,
    /// JSON. Lists leave it out.
    pub result: Option<String>,
    pub error: Option<Json<Error>>,
    pub artifacts: Vec<String>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Default)]
pub struct JobFilter {
    pub kind: Option<JobKind>,
    pub status: Option<JobStatus>,
    pub label: Option<Label>,
}

macro_rules! select_jobs {
    ($result:literal, $rest:literal) => {
        concat!(
            "SELECT id, kind, label, status, request::text, phase, fraction, attempts, repeats, error, created_at, started_at, finished_at,
             ARRAY(SELECT name FROM artifacts WHERE job_id = coalesce(shares, jobs.id) ORDER BY name) AS artifacts, ",
            $result,
            "::text AS result FROM jobs WHERE project_id = $1 ",
            $rest
        )
    };
}

fn no_job(id: Uuid) -> Error {
    Code::NotFound.because(format!("there is no job {id}"))
}

impl Project {
    /// The job made earlier under this key, if the request is the same.
    pub async fn repeated_job(&self, key: Option<&str>, request_hash: Digest) -> Result<Option<Uuid>> {
        let Some(key) = key else { return Ok(None) };
        let sql = "SELECT id, request_hash FROM jobs WHERE (project_id, idempotency_key) = ($1, $2)";
        let Some((id, hash)) =
            sqlx::query_as::<_, (Uuid, String)>(sql).bind(self.id).bind(key).fetch_optional(&self.pool).await?
        else {
            return Ok(None);
        };
        ensure!(
            hash == request_hash.to_string(),
            IdempotencyMismatch,
            "that Idempotency-Key was used for a different request, job {id}; use a new key"
        );
        Ok(Some(id))
    }

    /// Queues a job. Gives its id, and whether it is new.
    pub async fn submit(&self, job: NewJob) -> Result<(Uuid, bool)> {
        let (id, Sent { fresh, owner, idempotency_key, request_hash }) = (Uuid::now_v7(), job.sent);
        let sql = "INSERT INTO jobs (id, project_id, kind, lane, label, request, pins, inputs, wants, fresh, idempotency_key, request_hash, owner)
                   VALUES ($1, $2, $3, $4, $5, $6::json, $7, $8, $9, $10, $11, $12, $13) ON CONFLICT (project_id, idempotency_key) DO NOTHING";
        let query = sqlx::query(sql).bind(id).bind(self.id).bind(job.kind.to_string()).bind(job.lane.to_string());
        let query = query.bind(job.label.map(|label| label.to_string())).bind(job.request).bind(Json(job.pins));
        let query = query
            .bind(job.inputs)
            .bind(job.wants)
            .bind(fresh)
            .bind(&idempotency_key)
            .bind(request_hash.to_string())
            .bind(owner);
        if query.execute(&self.pool).await?.rows_affected() > 0 {
            return Ok((id, true));
        }
        let earlier = self.repeated_job(idempotency_key.as_deref(), request_hash).await?;
        earlier
            .map(|id| (id, false))
            .ok_or_else(|| Code::Unavailable.because("a job with that key was just deleted; try again"))
    }

    /// The latest job with this memo.
    pub async fn recall(&self, memo: Digest) -> Result<Option<Uuid>> {
        let sql = "SELECT id FROM jobs WHERE (project_id, memo) = ($1, $2) ORDER BY id DESC LIMIT 1";
        Ok(sqlx::query_scalar(sql).bind(self.id).bind(memo.hex()).fetch_optional(&self.pool).await?)
    }

    pub async fn queued_jobs(&self) -> Result<i64> {
        let sql = "SELECT count(*) FROM jobs WHERE project_id = $1 AND status = 'queued'";
        Ok(sqlx::query_scalar(sql).bind(self.id).fetch_one(&self.pool).await?)
    }

    pub async fn job(&self, id: Uuid) -> Result<JobRow> {
        let sql = select_jobs!(
            "coalesce(result, (SELECT result FROM jobs holder WHERE holder.id = jobs.shares))",
            "AND id = $2"
        );
        let mut job: JobRow =
            sqlx::query_as(sql).bind(self.id).bind(id).fetch_optional(&self.pool).await?.ok_or_else(|| no_job(id))?;
        if let Some(result) = job.result.as_mut().filter(|_| job.repeats.is_some())
            && let Some(at) = result.rfind(COMPUTED_PROMPTS)
        {
            result.replace_range(at + COMPUTED_PROMPTS.len().., "0}");
        }
        Ok(job)
    }

    pub async fn job_without_result(&self, id: Uuid) -> Result<JobRow> {
        sqlx::query_as(select_jobs!("NULL", "AND id = $2"))
            .bind(self.id)
            .bind(id)
            .fetch_optional(&self.pool)
            .await?
            .ok_or_else(|| no_job(id))
    }

    pub async fn jobs(&self, filter: JobFilter, page: Page) -> Result<Vec<JobRow>> {
        let sql = select_jobs!(
            "NULL",
            "AND ($2 IS NULL OR kind = $2) AND ($3 IS NULL OR status = $3) AND ($4 IS NULL OR label = $4)
             AND ($5 IS NULL OR id < $5) ORDER BY id DESC LIMIT $6"
        );
        let query = sqlx::query_as(sql).bind(self.id).bind(filter.kind.map(|kind| kind.to_string()));
        let query = query
            .bind(filter.status.map(|status| status.to_string()))
            .bind(filter.label.map(|label| label.to_string()));
        Ok(query.bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }

    pub async fn artifact(&self, job: Uuid, name: &str) -> Result<Vec<u8>> {
        let sql = "SELECT data FROM jobs JOIN artifacts ON job_id = coalesce(shares, id) WHERE (jobs.project_id, id, name) = ($1, $2, $3)";
        let data = sqlx::query_scalar(sql).bind(self.id).bind(job).bind(name).fetch_optional(&self.pool).await?;
        data.ok_or_else(|| Code::NotFound.because(format!("job {job} has no artifact {name}")))
    }

    /// A queued job ends at once. A running one is flagged, and ends when its worker has stopped.
    pub async fn cancel_job(&self, id: Uuid) -> Result<()> {
        let sql = "UPDATE jobs SET cancel_requested = true,
                       status = CASE status WHEN 'queued' THEN 'cancelled' ELSE status END,
                       phase = CASE status WHEN 'queued' THEN 'cancelled' ELSE phase END,
                       finished_at = CASE status WHEN 'queued' THEN now() END
                   WHERE (project_id, id) = ($1, $2) AND status IN ('queued', 'running')";
        sqlx::query(sql).bind(self.id).bind(id).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn delete_job(&self, id: Uuid) -> Result<()> {
        ensure!(
            self.job_without_result(id).await?.status.is_done(),
            InUse,
            "job {id} has not finished; cancel it first"
        );
        let mut transaction = self.pool.begin().await?;
        self.refuse_if_in_use(&mut transaction, &id.to_string()).await?;
        let statements = [
            "SELECT FROM jobs WHERE (project_id, id) = ($1, $2) FOR UPDATE",
            // The first of the jobs that share its result takes that over.
            "WITH heir AS (SELECT id FROM jobs WHERE (project_id, shares) = ($1, $2) ORDER BY id LIMIT 1 FOR NO KEY UPDATE),
                 files AS (UPDATE artifacts SET job_id = heir.id FROM heir WHERE job_id = $2)
             UPDATE jobs SET shares = nullif(heir.id, jobs.id), result = (SELECT result FROM jobs old WHERE old.id = $2 AND jobs.id = heir.id)
             FROM heir WHERE shares = $2",
            "DELETE FROM jobs WHERE (project_id, id) = ($1, $2)",
        ];
        for sql in statements {
            sqlx::query(sql).bind(self.id).bind(id).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Spares the inputs of unfinished jobs.
    pub(super) async fn refuse_if_in_use(&self, connection: &mut PgConnection, input: &str) -> Result<()> {
        let sql = "SELECT id FROM jobs WHERE project_id = $1 AND status IN ('queued', 'running') AND $2 = ANY(inputs) LIMIT 1";
        if let Some(job) =
            sqlx::query_scalar::<_, Uuid>(sql).bind(self.id).bind(input).fetch_optional(connection).await?
        {
            fail!(InUse, "the unfinished job {job} needs it; wait for that job or cancel it");
        }
        Ok(())
    }
}
