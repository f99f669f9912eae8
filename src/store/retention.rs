//! Deletes what has been kept for long enough.

use std::time::Duration;

use uuid::Uuid;

use super::{ProjectRow, Store};
use crate::domain::{Code, Result};

/// `None` keeps for ever.
#[derive(Clone, Copy)]
pub struct Retention {
    /// Of finished jobs, and of uploads that no registered model needs.
    pub work: Option<Duration>,
    pub audit_log: Option<Duration>,
}

/// Webhook deliveries that have ended are kept for this long.
const DELIVERIES: Duration = Duration::from_secs(30 * 86_400);

#[derive(sqlx::FromRow)]
struct Expired {
    #[sqlx(flatten)]
    project: ProjectRow,
    collection: String,
    id: Uuid,
}

impl Store {
    pub async fn enforce(&self, retention: Retention) -> Result<()> {
        let sql = "WITH unfinished AS (DELETE FROM resumable_uploads WHERE expires_at < now()),
                       ended AS (DELETE FROM deliveries WHERE next_attempt_at IS NULL AND created_at < now() - $2)
                   DELETE FROM audit_log WHERE at < now() - $1";
        sqlx::query(sql).bind(retention.audit_log).bind(DELIVERIES).execute(&self.pool).await?;
        let sql = "SELECT project_id, name AS project_name, model_roots, collection, id FROM projects JOIN (
                       (SELECT project_id, 'jobs' AS collection, id FROM jobs WHERE finished_at < now() - $1 LIMIT 1000)
                       UNION ALL
                       SELECT project_id, 'uploads', id FROM uploads u WHERE created_at < now() - $1
                           AND NOT EXISTS (SELECT FROM models WHERE (project_id, source) = (u.project_id, 'upload:' || u.id))
                   ) expired USING (project_id)";
        let expired: Vec<Expired> = sqlx::query_as(sql).bind(retention.work).fetch_all(&self.pool).await?;
        for Expired { project, collection, id } in expired {
            let project = self.project(project);
            match if collection == "jobs" { project.delete_job(id).await } else { project.delete_upload(id).await } {
                Ok(()) => {
                    project.begin_act(None, "DELETE", &format!("/v1/{collection}/{id}")).await?.end(204, None).await
                }
                Err(error) if matches!(error.code, Code::InUse | Code::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
