//! Models by content: where their files are, and what has been computed from them.

use std::path::PathBuf;

use bytes::Bytes;
use sqlx::{PgConnection, types::Json};

use super::{Project, parsed};
use crate::domain::{Digest, Location, Manifest, Result};

pub struct Content {
    pub manifest: Manifest,
    /// Latest first.
    pub copies: Vec<Location>,
}

impl Project {
    pub async fn content(&self, digest: Digest) -> Result<Option<Content>> {
        let sql = "SELECT manifest, ARRAY(SELECT location FROM copies c WHERE (c.project_id, c.digest) = ($1, $2) ORDER BY created_at DESC)
                   FROM contents WHERE (project_id, digest) = ($1, $2)";
        let row: Option<(Json<Manifest>, Vec<Json<Location>>)> =
            sqlx::query_as(sql).bind(self.id).bind(digest.to_string()).fetch_optional(&self.pool).await?;
        Ok(row.map(|(manifest, copies)| Content {
            manifest: manifest.0,
            copies: copies.into_iter().map(|copy| copy.0).collect(),
        }))
    }

    /// An imported fingerprint has no location.
    pub async fn keep_content(&self, manifest: &Manifest, outline: String, location: Option<&Location>) -> Result<()> {
        let sql = "WITH content AS (INSERT INTO contents (project_id, digest, manifest, outline) VALUES ($1, $2, $3::json, $4::json) ON CONFLICT DO NOTHING)
                   INSERT INTO copies (project_id, digest, location) SELECT $1, $2, $5 WHERE $5 IS NOT NULL ON CONFLICT DO NOTHING";
        let query =
            sqlx::query(sql).bind(self.id).bind(manifest.digest().to_string()).bind(serde_json::to_string(manifest)?);
        query.bind(outline).bind(location.map(Json)).execute(&self.pool).await?;
        Ok(())
    }

    /// Forgets a content that has no name, no copy and no unfinished job left, with all that came of it.
    /// The caller then deletes its blobs.
    pub(super) async fn forget_if_unused(&self, connection: &mut PgConnection, digest: &str) -> Result<bool> {
        let sql = "WITH unused AS (
                       SELECT WHERE NOT EXISTS (SELECT FROM models WHERE (project_id, digest) = ($1, $2))
                       AND NOT EXISTS (SELECT FROM copies WHERE (project_id, digest) = ($1, $2))
                       AND NOT EXISTS (SELECT FROM jobs WHERE project_id = $1 AND status IN ('queued', 'running') AND $2 = ANY(inputs))),
                   prints AS (DELETE FROM fingerprints USING unused WHERE (project_id, digest) = ($1, $2))
                   DELETE FROM contents USING unused WHERE (project_id, digest) = ($1, $2)";
        Ok(sqlx::query(sql).bind(self.id).bind(digest).execute(connection).await?.rows_affected() > 0)
    }

    /// The same, with its blobs.
    pub async fn forget(&self, digest: Digest) -> Result<()> {
        let digest = digest.to_string();
        if self.forget_if_unused(&mut *self.pool.acquire().await?, &digest).await? {
            self.blobs.delete_under(&self.content_prefix(&digest)).await?;
        }
        Ok(())
    }

    pub(super) fn content_prefix(&self, digest: &str) -> String {
        format!("{}/contents/{}", self.id, digest.trim_start_matches("sha256:"))
    }

    /// The newest that is stored: its version, and its file on this machine unless that has been lost.
    pub async fn fingerprint(&self, digest: Digest) -> Result<Option<(u32, PathBuf)>> {
        let sql = "SELECT version, blob FROM fingerprints WHERE (project_id, digest) = ($1, $2) ORDER BY version DESC LIMIT 1";
        let row = sqlx::query_as::<_, (i32, String)>(sql)
            .bind(self.id)
            .bind(digest.to_string())
            .fetch_optional(&self.pool)
            .await?;
        let found =
            row.map(|(version, key)| self.blobs.local_path(&key).map(|path| (version as u32, path))).transpose()?;
        Ok(found.filter(|(_, path)| path.is_file()))
    }

    pub async fn keep_fingerprint(&self, digest: Digest, version: u32, file: Bytes) -> Result<()> {
        let key = format!("{}/fingerprint-{version}.safetensors", self.content_prefix(&digest.to_string()));
        self.blobs.put(&key, file).await?;
        let sql = "INSERT INTO fingerprints (project_id, digest, version, blob) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
        sqlx::query(sql)
            .bind(self.id)
            .bind(digest.to_string())
            .bind(version as i32)
            .bind(key)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub async fn derivation(&self, digest: Digest, key: &str) -> Result<Option<Bytes>> {
        let sql = "SELECT data FROM derivations WHERE (project_id, digest, key) = ($1, $2, $3)";
        let data: Option<Vec<u8>> =
            sqlx::query_scalar(sql).bind(self.id).bind(digest.to_string()).bind(key).fetch_optional(&self.pool).await?;
        Ok(data.map(Bytes::from))
    }

    pub async fn keep_derivation(&self, digest: Digest, key: &str, data: &[u8]) -> Result<()> {
        let sql =
            "INSERT INTO derivations (project_id, digest, key, data) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
        sqlx::query(sql).bind(self.id).bind(digest.to_string()).bind(key).bind(data).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn file_hash(&self, stamp: &str) -> Result<Option<Digest>> {
        let sql = "SELECT sha256 FROM file_hashes WHERE (project_id, stamp) = ($1, $2)";
        sqlx::query_scalar(sql).bind(self.id).bind(stamp).fetch_optional(&self.pool).await?.map(parsed).transpose()
    }

    pub async fn keep_file_hash(&self, stamp: &str, hash: Digest) -> Result<()> {
        let sql = "INSERT INTO file_hashes (project_id, stamp, sha256) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        sqlx::query(sql).bind(self.id).bind(stamp).bind(hash.to_string()).execute(&self.pool).await?;
        Ok(())
    }
}
