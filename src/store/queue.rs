//! Which job a worker takes next, and what becomes of the jobs of a worker that has died.

use std::time::Duration;

use sqlx::types::Json;
use uuid::Uuid;

use super::{Attempt, Pins, ProjectRow, Store};
use crate::domain::{Code, JobKind, Lane, Result};

/// A job that has taken this many workers with it is not tried again.
const MAX_CRASHES: i32 = 3;

#[derive(sqlx::FromRow)]
pub struct Claimed {
    pub id: Uuid,
    #[sqlx(flatten)]
    project: ProjectRow,
    attempts: i32,
    #[sqlx(try_from = "String")]
    pub kind: JobKind,
    #[sqlx(try_from = "String")]
    pub lane: Lane,
    pub request: String,
    pub pins: Json<Pins>,
    pub inputs: Vec<String>,
    /// Earlier attempts that found the database or the storage out of reach.
    pub setbacks: i32,
    /// Whether an earlier job's result will not do.
    pub fresh: bool,
}

/// What a worker can take.
pub struct Offer {
    pub worker: Uuid,
    /// Each with whether its slots are full.
    pub lanes: Vec<(Lane, bool)>,
    /// As in the worker's row.
    pub holds: Vec<String>,
    /// Whether it is a command's own, and takes only that command's jobs.
    pub private: bool,
}

pub struct Claim {
    pub attempt: Attempt,
    pub job: Claimed,
}

/// Projects take turns: first the one with the fewest jobs running in the lane, and then the one that has
/// waited longest. Within a project the oldest job goes first, but one whose model this worker holds gains
/// 30 s. For 2 s a job is left to another worker that holds its model and has room.
///
/// A worker that is full takes one job more, of a project that has none running in the lane. So however
/// long one project's jobs are, another's starts within seconds.
///
/// Two jobs on their last chance never share a worker, so that one which kills workers fails alone.
const CLAIM: &str = "
    WITH waiting AS (
        SELECT job.id, crowded, job.wants = ANY($3) IS TRUE AS held, served_at,
            (SELECT count(*) FROM jobs WHERE status = 'running' AND (project_id, lane) = (p.project_id, l.lane)) AS busy
        FROM projects p, unnest($2::text[], $5::boolean[]) l (lane, crowded), LATERAL (
            SELECT id, wants FROM jobs WHERE status = 'queued' AND (project_id, lane) = (p.project_id, l.lane)
                AND not_before <= now() AND (owner = $1 OR NOT $6) ORDER BY id LIMIT 64
        ) job
    ), next AS (
        SELECT id FROM jobs j JOIN waiting USING (id)
        WHERE status = 'queued'
            AND (NOT crowded OR (busy = 0 AND created_at < now() - interval '2 s'))
            AND ($6 OR NOT EXISTS (SELECT FROM workers WHERE id = owner))
            AND (crashes < $4 - 1 OR NOT EXISTS (SELECT FROM jobs WHERE status = 'running' AND worker = $1 AND crashes >= $4 - 1))
            AND (held OR created_at < now() - interval '2 s' OR NOT EXISTS (
                SELECT FROM workers w WHERE w.id <> $1 AND j.wants = ANY(holds) AND seen_at > now() - interval '5 s'
                    AND slots > (SELECT count(*) FROM jobs WHERE status = 'running' AND worker = w.id AND lane = j.lane)))
        ORDER BY attempts = 0, busy, served_at, created_at - held::int * interval '30 s'
        LIMIT 1 FOR NO KEY UPDATE OF j SKIP LOCKED
    ), claimed AS (
        UPDATE jobs SET status = 'running', phase = 'starting', fraction = 0, attempts = attempts + 1, worker = $1,
            heard_at = now(), started_at = coalesce(started_at, now())
        WHERE id = (SELECT id FROM next)
        RETURNING id, project_id, attempts, kind, lane, request::text, pins, inputs, setbacks, fresh
    ), turn AS (
        UPDATE projects SET served_at = now() WHERE project_id = (SELECT project_id FROM claimed)
    )
    SELECT claimed.*, name AS project_name, model_roots FROM claimed JOIN projects USING (project_id)";

impl Store {
    /// Starts an attempt at the next job that a worker has room for.
    pub async fn claim(&self, Offer { worker, lanes, holds, private }: &Offer) -> Result<Option<Claim>> {
        let (lanes, crowded): (Vec<_>, Vec<_>) =
            lanes.iter().map(|(lane, crowded)| (lane.to_string(), *crowded)).unzip();
        let query =
            sqlx::query_as(CLAIM).bind(worker).bind(lanes).bind(holds).bind(MAX_CRASHES).bind(crowded).bind(private);
        let Some(job): Option<Claimed> = query.fetch_optional(&self.pool).await? else { return Ok(None) };
        Ok(Some(Claim {
            attempt: Attempt { project: self.project(job.project.clone()), job: job.id, number: job.attempts },
            job,
        }))
    }

    /// Takes back the jobs whose workers have been silent for this long, and gives their number. Nobody
    /// could speak while Postgres was down, so the time counts from its start at the earliest.
    pub async fn recover_jobs(&self, silence: Duration) -> Result<u64> {
        let sql = "
            WITH lost AS (
                SELECT id, CASE WHEN cancel_requested THEN 'cancelled' WHEN crashes + 1 >= $1 THEN 'failed' ELSE 'queued' END AS fate
                FROM jobs WHERE status = 'running' AND greatest(heard_at, pg_postmaster_start_time()) < now() - $3
                FOR NO KEY UPDATE SKIP LOCKED
            ), gone AS (
                DELETE FROM workers WHERE greatest(seen_at, pg_postmaster_start_time()) < now() - $3
            )
            UPDATE jobs SET crashes = crashes + 1, status = fate, phase = fate, fraction = 0,
                error = CASE fate WHEN 'failed' THEN $2::json END, finished_at = CASE WHEN fate <> 'queued' THEN now() END
            FROM lost WHERE jobs.id = lost.id";
        let reason = Code::WorkerCrashed.because(format!(
            "{MAX_CRASHES} workers died while running this job, perhaps for lack of memory; it is not tried again"
        ));
        let query = sqlx::query(sql).bind(MAX_CRASHES).bind(serde_json::to_string(&reason)?).bind(silence);
        Ok(query.execute(&self.pool).await?.rows_affected())
    }
}
