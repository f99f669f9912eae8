//! Who did what.

use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{KeyRow, Page, Project};
use crate::domain::Result;

#[derive(Serialize, ToSchema, sqlx::FromRow)]
pub struct AuditEntry {
    pub id: Uuid,
    pub at: DateTime<Utc>,
    /// Null for what the server did by itself.
    pub key_id: Option<Uuid>,
    pub key_name: String,
    pub method: String,
    pub path: String,
    /// Of the answer. Null if the client left before there was one.
    pub status: Option<i32>,
    /// What the request made.
    pub location: Option<String>,
}

/// An entry whose outcome is not known yet.
#[derive(Clone)]
pub struct Act {
    project: Project,
    id: Uuid,
}

impl Project {
    /// With no key, the act is retention's.
    pub async fn begin_act(&self, key: Option<&KeyRow>, method: &str, path: &str) -> Result<Act> {
        let (id, name) = (Uuid::now_v7(), key.map_or("retention", |key| &key.name));
        let sql = "INSERT INTO audit_log (id, project_id, key_id, key_name, method, path) VALUES ($1, $2, $3, $4, $5, left($6, 1200))";
        let query = sqlx::query(sql).bind(id).bind(self.id).bind(key.map(|key| key.id)).bind(name);
        query.bind(method).bind(path).execute(&self.pool).await?;
        Ok(Act { project: self.clone(), id })
    }

    pub async fn audit_log(&self, key: Option<Uuid>, page: Page) -> Result<Vec<AuditEntry>> {
        let sql = "SELECT id, at, key_id, key_name, method, path, status, location FROM audit_log
                   WHERE project_id = $1 AND ($2 IS NULL OR key_id = $2) AND ($3 IS NULL OR id < $3) ORDER BY id DESC LIMIT $4";
        Ok(sqlx::query_as(sql).bind(self.id).bind(key).bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }
}

impl Act {
    /// The first outcome stands. What was done stays done if this fails, so it is only logged.
    pub async fn end(&self, status: u16, location: Option<&str>) {
        let sql = "UPDATE audit_log SET status = $2, location = $3 WHERE id = $1 AND status IS NULL";
        if let Err(error) =
            sqlx::query(sql).bind(self.id).bind(i32::from(status)).bind(location).execute(&self.project.pool).await
        {
            tracing::warn!(%error, entry = %self.id, status, "an outcome is missing from the audit log");
        }
    }
}
