//! The queue library's side of a job: a ticket that tells a worker to look at the job's row.

use graphile_worker::{JobSpec, WorkerUtils};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::Store;
use crate::domain::{Code, Error, Result};

pub const QUEUE_SCHEMA: &str = "forebear_queue";

/// Any number, the same in every process.
const MIGRATION_LOCK: i64 = 0x666f_7265_6265_6172;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub job: Uuid,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Code::Unavailable.because(format!("the job queue failed ({error}); try again shortly"))
}

pub(super) async fn migrate(pool: &PgPool) -> Result<()> {
    let mut turn = pool.begin().await?;
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(MIGRATION_LOCK).execute(&mut *turn).await?;
    WorkerUtils::new(pool.clone(), QUEUE_SCHEMA).migrate().await.map_err(failed)?;
    Ok(turn.commit().await?)
}

/// Queues a job as part of the caller's transaction. The task is its kind, and its flag its lane.
pub(super) async fn enqueue(
    pool: &PgPool,
    connection: &mut PgConnection,
    job: Uuid,
    kind: &str,
    lane: &str,
) -> Result<()> {
    let spec = JobSpec { job_key: Some(job.to_string()), flags: Some(vec![lane.into()]), ..Default::default() };
    let mut queue = WorkerUtils::new(pool.clone(), QUEUE_SCHEMA).with_executor(connection);
    queue.add_raw_job(kind, Ticket { job }, spec).await.map_err(failed)?;
    Ok(())
}

impl Store {
    /// Gives a new ticket to each unfinished job that has none which could still run.
    pub async fn requeue_stranded_jobs(&self) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        let sql = "SELECT id, kind, lane FROM jobs WHERE status IN ('queued', 'running') AND NOT EXISTS (
                       SELECT FROM forebear_queue.jobs ticket WHERE ticket.key = jobs.id::text AND ticket.attempts < ticket.max_attempts
                   ) ORDER BY id FOR UPDATE SKIP LOCKED";
        for (id, kind, lane) in sqlx::query_as::<_, (Uuid, String, String)>(sql).fetch_all(&mut *transaction).await? {
            enqueue(&self.pool, &mut transaction, id, &kind, &lane).await?;
        }
        Ok(transaction.commit().await?)
    }
}
