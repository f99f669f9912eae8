//! What the workers say of themselves, and what they are asked to keep or let go of.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

use super::{Project, Store, parsed};
use crate::domain::{Digest, ModelName, Result};

/// A worker that has been silent for this long is given up.
pub const DEAD_AFTER: std::time::Duration = std::time::Duration::from_secs(15);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resident {
    pub project: Uuid,
    /// The name under which it was loaded.
    pub model: ModelName,
    pub digest: Digest,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub host: String,
    pub device: String,
    pub precision: String,
    pub process_bytes: u64,
    pub budget_bytes: u64,
    /// A GPU's free and total bytes.
    pub device_bytes: Option<(u64, u64)>,
    pub resident: Vec<Resident>,
}

#[derive(sqlx::FromRow)]
pub struct WorkerRow {
    pub id: Uuid,
    pub status: Json<WorkerStatus>,
    /// The project's own.
    pub jobs: Vec<Uuid>,
    pub evictions: Vec<String>,
    pub started_at: DateTime<Utc>,
    pub seen_at: DateTime<Utc>,
}

/// Each model as its [`tag`].
#[derive(sqlx::FromRow)]
pub struct Orders {
    pub pinned: Vec<String>,
    /// Those asked for, and those that have been deleted.
    pub evictions: Vec<String>,
}

#[derive(Serialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct LaneLoad {
    pub lane: String,
    pub queued: i64,
    pub running: i64,
}

/// A model of one project, in a list that all projects share.
pub fn tag(project: Uuid, model: impl std::fmt::Display) -> String {
    format!("{project} {model}")
}

impl Store {
    pub async fn heartbeat(
        &self,
        worker: Uuid,
        status: &WorkerStatus,
        slots: usize,
        holds: &[String],
    ) -> Result<Orders> {
        let sql = "
            WITH before AS (SELECT evictions FROM workers WHERE id = $1), beat AS (
                INSERT INTO workers (id, status, slots, holds) VALUES ($1, $2::json, $3, $4)
                ON CONFLICT (id) DO UPDATE SET status = $2::json, holds = $4, seen_at = now(),
                    evictions = ARRAY(SELECT unnest(workers.evictions) EXCEPT SELECT unnest(evictions) FROM before)
            )
            SELECT ARRAY(SELECT project_id || ' ' || digest FROM pinned_models) AS pinned,
                ARRAY(SELECT unnest(evictions) FROM before UNION
                    SELECT project || ' ' || model FROM unnest($5::uuid[], $6::text[]) resident (project, model)
                    WHERE NOT EXISTS (SELECT FROM contents WHERE (project_id, digest) = (project, model))) AS evictions";
        let (projects, digests): (Vec<_>, Vec<_>) =
            status.resident.iter().map(|model| (model.project, model.digest.to_string())).unzip();
        let query =
            sqlx::query_as(sql).bind(worker).bind(serde_json::to_string(status)?).bind(slots as i32).bind(holds);
        Ok(query.bind(projects).bind(digests).fetch_one(&self.pool).await?)
    }

    pub async fn retire(&self, worker: Uuid) -> Result<()> {
        sqlx::query("DELETE FROM workers WHERE id = $1").bind(worker).execute(&self.pool).await?;
        Ok(())
    }

    /// Of one project, or of all.
    pub async fn load(&self, project: Option<Uuid>) -> Result<Vec<LaneLoad>> {
        let sql = "SELECT lane, count(*) FILTER (WHERE status = 'queued') AS queued, count(*) FILTER (WHERE status = 'running') AS running
                   FROM unnest($2::text[]) WITH ORDINALITY lanes (lane, place) LEFT JOIN (
                       SELECT lane, status FROM jobs WHERE status IN ('queued', 'running') AND ($1 IS NULL OR project_id = $1)
                   ) unfinished USING (lane) GROUP BY lane, place ORDER BY place";
        let lanes = <crate::domain::Lane as strum::VariantNames>::VARIANTS;
        Ok(sqlx::query_as(sql).bind(project).bind(lanes).fetch_all(&self.pool).await?)
    }
}

impl Project {
    /// Those that are alive.
    pub async fn workers(&self) -> Result<Vec<WorkerRow>> {
        let sql = "SELECT id, status, evictions, started_at, seen_at,
                       ARRAY(SELECT id FROM jobs WHERE project_id = $1 AND status = 'running' AND worker = w.id ORDER BY id) AS jobs
                   FROM workers w WHERE seen_at > now() - $2 ORDER BY id";
        Ok(sqlx::query_as(sql).bind(self.id).bind(DEAD_AFTER).fetch_all(&self.pool).await?)
    }

    pub async fn pinned_models(&self) -> Result<Vec<Digest>> {
        let sql = "SELECT digest FROM pinned_models WHERE project_id = $1 ORDER BY digest";
        sqlx::query_scalar(sql).bind(self.id).fetch_all(&self.pool).await?.into_iter().map(parsed).collect()
    }

    pub async fn set_pinned(&self, digest: Digest, pinned: bool) -> Result<()> {
        let sql = match pinned {
            true => "INSERT INTO pinned_models (project_id, digest) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            false => "DELETE FROM pinned_models WHERE (project_id, digest) = ($1, $2)",
        };
        sqlx::query(sql).bind(self.id).bind(digest.to_string()).execute(&self.pool).await?;
        Ok(())
    }

    /// Asks every worker to let go of a model.
    pub async fn evict(&self, digest: Digest) -> Result<()> {
        let sql = "UPDATE workers SET evictions = array_append(evictions, $1) WHERE $1 <> ALL(evictions)";
        sqlx::query(sql).bind(tag(self.id, digest)).execute(&self.pool).await?;
        Ok(())
    }
}
