//! Projects. Each has its own keys, secrets, models, sets and jobs, and sees nothing of the others.

use serde::Serialize;
use sqlx::{AssertSqlSafe, PgPool};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Blobs, Page, Store, TABLES};
use crate::domain::{Code, Name, Result, Seed, ensure};

/// The project that the admin key belongs to.
const DEFAULT: &str = "default";

#[derive(Clone, Serialize, ToSchema, sqlx::FromRow)]
#[schema(as = Project)]
pub struct ProjectRow {
    #[sqlx(rename = "project_id")]
    pub id: Uuid,
    #[sqlx(rename = "project_name")]
    pub name: String,
    /// Whether it may read `file:` models.
    pub model_roots: bool,
}

/// The store as one project sees it. All of a project's rows are reached through this.
#[derive(Clone)]
pub struct Project {
    pub id: Uuid,
    pub name: String,
    pub model_roots: bool,
    pub(super) pool: PgPool,
    pub blobs: Blobs,
}

impl Store {
    pub fn project(&self, ProjectRow { id, name, model_roots }: ProjectRow) -> Project {
        Project { id, name, model_roots, pool: self.pool.clone(), blobs: self.blobs.clone() }
    }

    /// Made with its secrets on first use.
    pub async fn default_project(&self) -> Result<Project> {
        match self.create_project(&DEFAULT.parse()?, true).await {
            Err(error) if error.code != Code::NameTaken => Err(error),
            _ => self.find_project(DEFAULT).await.map(|row| self.project(row)),
        }
    }

    pub async fn create_project(&self, name: &Name, model_roots: bool) -> Result<ProjectRow> {
        let sql = "INSERT INTO projects (project_id, name, model_roots, sampling_seed, signing_key) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (name) DO NOTHING RETURNING project_id, name AS project_name, model_roots";
        let (seed, signing_key): ([u8; 32], [u8; 32]) = rand::random();
        let query = sqlx::query_as(sql)
            .bind(Uuid::now_v7())
            .bind(name.to_string())
            .bind(model_roots)
            .bind(seed)
            .bind(signing_key);
        query
            .fetch_optional(&self.pool)
            .await?
            .ok_or_else(|| Code::NameTaken.because(format!("there is already a project named {name}")))
    }

    /// By id, or else by name.
    pub async fn find_project(&self, key: &str) -> Result<ProjectRow> {
        let sql =
            "SELECT project_id, name AS project_name, model_roots FROM projects WHERE project_id = $2 OR name = $1
                   ORDER BY project_id = $2 DESC LIMIT 1";
        let found = sqlx::query_as(sql).bind(key).bind(key.parse::<Uuid>().ok()).fetch_optional(&self.pool).await?;
        found.ok_or_else(|| Code::NotFound.because(format!("no project has the id or name {key}")))
    }

    pub async fn projects(&self, page: Page) -> Result<Vec<ProjectRow>> {
        let sql =
            "SELECT project_id, name AS project_name, model_roots FROM projects WHERE $1 IS NULL OR project_id < $1
                   ORDER BY project_id DESC LIMIT $2";
        Ok(sqlx::query_as(sql).bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }
}

impl Project {
    pub fn is_default(&self) -> bool {
        self.name == DEFAULT
    }

    pub async fn signing_key(&self) -> Result<[u8; 32]> {
        let sql = "SELECT signing_key FROM projects WHERE project_id = $1";
        Ok(sqlx::query_scalar(sql).bind(self.id).fetch_one(&self.pool).await?)
    }

    pub async fn seed(&self) -> Result<Seed> {
        let sql = "SELECT sampling_seed FROM projects WHERE project_id = $1";
        Ok(Seed::new(sqlx::query_scalar(sql).bind(self.id).fetch_one(&self.pool).await?))
    }

    /// With all its rows and blobs. Its running jobs stop when they next report.
    pub async fn delete(&self) -> Result<()> {
        ensure!(!self.is_default(), InUse, "the default project holds the admin key, and cannot be deleted");
        // Workers lock a job and then its project, so they must have let go of its jobs first.
        let sql = "WITH keys AS (UPDATE api_keys SET revoked_at = now() WHERE project_id = $1)
                   UPDATE jobs SET status = 'cancelled', phase = 'cancelled', finished_at = now()
                   WHERE project_id = $1 AND status IN ('queued', 'running')";
        sqlx::query(sql).bind(self.id).execute(&self.pool).await?;
        let mut transaction = self.pool.begin().await?;
        // Until the commit, no row of it can be added.
        sqlx::query("SELECT FROM projects WHERE project_id = $1 FOR UPDATE")
            .bind(self.id)
            .execute(&mut *transaction)
            .await?;
        for table in TABLES.iter().rev().filter(|table| **table != "blobs") {
            let sql = AssertSqlSafe(format!("DELETE FROM {table} WHERE project_id = $1"));
            sqlx::query(sql).bind(self.id).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        self.delete_released_blobs().await;
        Ok(())
    }
}
