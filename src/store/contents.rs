//! Models by content: where their files are, and what has been computed from them.

use bytes::Bytes;
use sqlx::{PgConnection, types::Json};

use super::{Local, Project, parsed};
use crate::domain::{Code, Digest, Location, Manifest, Result};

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
    pub(super) async fn forget_if_unused(&self, connection: &mut PgConnection, digest: &str) -> Result<()> {
        let sql = "WITH unused AS (
                       SELECT WHERE NOT EXISTS (SELECT FROM models WHERE (project_id, digest) = ($1, $2))
                       AND NOT EXISTS (SELECT FROM copies WHERE (project_id, digest) = ($1, $2))
                       AND NOT EXISTS (SELECT FROM jobs WHERE project_id = $1 AND status IN ('queued', 'running') AND $2 = ANY(inputs))),
                   prints AS (DELETE FROM fingerprints USING unused WHERE (project_id, digest) = ($1, $2))
                   DELETE FROM contents USING unused WHERE (project_id, digest) = ($1, $2)";
        sqlx::query(sql).bind(self.id).bind(digest).execute(connection).await?;
        Ok(())
    }

    /// The same, with its blobs.
    pub async fn forget(&self, digest: Digest) -> Result<()> {
        self.forget_if_unused(&mut *self.pool.acquire().await?, &digest.to_string()).await?;
        self.delete_released_blobs().await;
        Ok(())
    }

    /// The newest that is stored, as its version, its blob and that blob's hash.
    async fn newest_fingerprint(&self, digest: Digest) -> Result<Option<(i32, String, Option<String>)>> {
        let sql = "SELECT version, blob, (SELECT sha256 FROM blobs WHERE key = blob) FROM fingerprints
                   WHERE (project_id, digest) = ($1, $2) ORDER BY version DESC LIMIT 1";
        Ok(sqlx::query_as(sql).bind(self.id).bind(digest.to_string()).fetch_optional(&self.pool).await?)
    }

    /// The newest that is stored, as a file on this machine, unless it has been lost or altered.
    pub async fn fingerprint(&self, digest: Digest) -> Result<Option<Local>> {
        let Some((_, key, sha256)) = self.newest_fingerprint(digest).await? else { return Ok(None) };
        match self.blobs.local(&key, sha256.map(parsed).transpose()?).await {
            Err(error) if matches!(error.code, Code::MissingFile | Code::BadCheckpoint) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn keep_fingerprint(&self, digest: Digest, version: u32, file: Bytes) -> Result<()> {
        if let Some((_, key, _)) =
            self.newest_fingerprint(digest).await?.filter(|(stored, ..)| *stored == version as i32)
        {
            // Jobs may be reading it, so it is written again only if it was lost.
            return if self.fingerprint(digest).await?.is_none() { self.put_blob(&key, file).await } else { Ok(()) };
        }
        let draft = self.draft(&tokio::runtime::Handle::current());
        let keep = async {
            let (key, mut transaction) = (draft.put(file).await?, self.pool.begin().await?);
            let sql = "INSERT INTO fingerprints (project_id, digest, version, blob) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
            let query = sqlx::query(sql).bind(self.id).bind(digest.to_string()).bind(version as i32).bind(&key);
            if query.execute(&mut *transaction).await?.rows_affected() > 0 {
                draft.keep(&mut transaction, vec![&key]).await?;
            }
            Ok(transaction.commit().await?)
        };
        let outcome = keep.await;
        draft.close().await;
        outcome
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
