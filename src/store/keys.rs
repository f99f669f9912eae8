//! API keys, stored only as hashes.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Page, Project, ProjectRow, Store};
use crate::domain::{Code, Digest, Result, Scope};

/// The names of the keys that the server makes for itself: the admin key, and those of single commands.
pub const OWN_KEYS: [&str; 2] = ["admin", "command"];

pub fn new_key() -> String {
    format!("fb_{}", URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()))
}

#[derive(Clone, Serialize, ToSchema, sqlx::FromRow)]
#[schema(as = Key)]
pub struct KeyRow {
    pub id: Uuid,
    pub name: String,
    #[sqlx(json)]
    pub scopes: Vec<Scope>,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub revoked_at: Option<DateTime<Utc>>,
}

impl KeyRow {
    pub fn allows(&self, needed: Scope) -> bool {
        self.scopes.iter().any(|&scope| scope >= needed)
    }
}

macro_rules! with_columns {
    ($before:literal, $after:literal) => {
        concat!($before, " id, k.name, to_json(scopes) AS scopes, k.created_at, expires_at, revoked_at ", $after)
    };
}

impl Store {
    /// A key that is neither revoked nor expired, and the project that it opens.
    pub async fn authenticate(&self, key: &str) -> Result<Option<(KeyRow, Project)>> {
        #[derive(sqlx::FromRow)]
        struct Found {
            #[sqlx(flatten)]
            key: KeyRow,
            #[sqlx(flatten)]
            project: ProjectRow,
        }
        let sql = with_columns!(
            "SELECT project_id, p.name AS project_name, model_roots,",
            "FROM api_keys k JOIN projects p USING (project_id)
             WHERE hash = $1 AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now())"
        );
        let found: Option<Found> = sqlx::query_as(sql).bind(Digest::of(key).hex()).fetch_optional(&self.pool).await?;
        Ok(found.map(|found| (found.key, self.project(found.project))))
    }
}

impl Project {
    pub async fn keep_key(
        &self,
        key: &str,
        name: &str,
        scopes: &[Scope],
        expires_at: Option<DateTime<Utc>>,
    ) -> Result<KeyRow> {
        let sql = with_columns!(
            "INSERT INTO api_keys AS k (id, project_id, name, hash, scopes, expires_at) VALUES ($1, $2, $3, $4, $5, $6) RETURNING",
            ""
        );
        let scopes: Vec<_> = scopes.iter().map(Scope::to_string).collect();
        let query = sqlx::query_as(sql).bind(Uuid::now_v7()).bind(self.id).bind(name).bind(Digest::of(key).hex());
        Ok(query.bind(scopes).bind(expires_at).fetch_one(&self.pool).await?)
    }

    pub async fn key(&self, id: Uuid) -> Result<KeyRow> {
        let query = sqlx::query_as(with_columns!("SELECT", "FROM api_keys k WHERE (project_id, id) = ($1, $2)"));
        let found = query.bind(self.id).bind(id).fetch_optional(&self.pool).await?;
        found.ok_or_else(|| Code::NotFound.because(format!("there is no key {id}")))
    }

    pub async fn keys(&self, page: Page) -> Result<Vec<KeyRow>> {
        let sql = with_columns!(
            "SELECT",
            "FROM api_keys k WHERE project_id = $1 AND ($2 IS NULL OR id < $2) ORDER BY id DESC LIMIT $3"
        );
        Ok(sqlx::query_as(sql).bind(self.id).bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }

    /// Its row stays, since the audit log names it.
    pub async fn revoke_key(&self, id: Uuid) -> Result<()> {
        let sql = "UPDATE api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE (project_id, id) = ($1, $2)";
        sqlx::query(sql).bind(self.id).bind(id).execute(&self.pool).await?;
        Ok(())
    }

    /// A key for one command's own server. It expires by itself in case the command is killed.
    pub async fn lend_key(&self, key: &str) -> Result<()> {
        self.keep_key(key, OWN_KEYS[1], &[Scope::Write], Some(Utc::now() + chrono::Days::new(7))).await.map(drop)
    }

    pub async fn take_back_key(&self, key: &str) -> Result<()> {
        let sql = "DELETE FROM api_keys WHERE (project_id, name, hash) = ($1, 'command', $2)";
        sqlx::query(sql).bind(self.id).bind(Digest::of(key).hex()).execute(&self.pool).await?;
        Ok(())
    }

    /// Makes `key` the admin key, in place of any earlier one.
    pub async fn set_admin_key(&self, key: &str) -> Result<()> {
        let sql = "WITH replaced AS (DELETE FROM api_keys WHERE project_id = $1 AND name = 'admin' AND hash <> $2)
                   INSERT INTO api_keys (id, project_id, name, hash, scopes) VALUES ($3, $1, 'admin', $2, '{operator}') ON CONFLICT (hash) DO NOTHING";
        sqlx::query(sql).bind(self.id).bind(Digest::of(key).hex()).bind(Uuid::now_v7()).execute(&self.pool).await?;
        Ok(())
    }
}
