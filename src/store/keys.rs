//! API keys, stored only as hashes.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use uuid::Uuid;

use super::{Project, Store};
use crate::domain::{Digest, Result};

pub fn new_key() -> String {
    format!("fb_{}", URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()))
}

impl Store {
    /// The project that a key opens.
    pub async fn authenticate(&self, key: &str) -> Result<Option<Project>> {
        let sql = "SELECT project_id FROM api_keys WHERE hash = $1 AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now())";
        let id = sqlx::query_scalar(sql).bind(Digest::of(key).hex()).fetch_optional(&self.pool).await?;
        Ok(id.map(|id| self.project(id)))
    }
}

impl Project {
    /// A key for one command's own server. It expires by itself in case the command is killed.
    pub async fn lend_key(&self, key: &str) -> Result<()> {
        let sql = "INSERT INTO api_keys (id, project_id, name, hash, scopes, expires_at)
                   VALUES ($1, $2, 'command', $3, '{admin}', now() + interval '7 days')";
        sqlx::query(sql).bind(Uuid::now_v7()).bind(self.id).bind(Digest::of(key).hex()).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn take_back_key(&self, key: &str) -> Result<()> {
        let sql = "DELETE FROM api_keys WHERE (project_id, name, hash) = ($1, 'command', $2)";
        sqlx::query(sql).bind(self.id).bind(Digest::of(key).hex()).execute(&self.pool).await?;
        Ok(())
    }

    /// Makes `key` the admin key, in place of any earlier one.
    pub async fn set_admin_key(&self, key: &str) -> Result<()> {
        let sql = "WITH replaced AS (DELETE FROM api_keys WHERE project_id = $1 AND name = 'admin' AND hash <> $2)
                   INSERT INTO api_keys (id, project_id, name, hash, scopes) VALUES ($3, $1, 'admin', $2, '{admin}')
                   ON CONFLICT (hash) DO NOTHING";
        sqlx::query(sql).bind(self.id).bind(Digest::of(key).hex()).bind(Uuid::now_v7()).execute(&self.pool).await?;
        Ok(())
    }
}
