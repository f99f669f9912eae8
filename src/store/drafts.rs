//! The account of blobs. A blob is written before the row that names it, and deleted after that row.

use std::{io::Read, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use sqlx::{PgConnection, PgPool};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{Blobs, Project, Store};
use crate::domain::{Code, Digest, Error, Result, ensure, fail};

/// A draft whose writer has been silent for this long is abandoned.
const PATIENCE: Duration = Duration::from_secs(60);
const MARK: &str = "forebear-storage";
/// Held by a backup, so that nothing which it has listed is deleted before it is copied.
pub(super) const BACKUP_LOCK: i64 = 0x666f_7265_6265_6172;

/// Blobs that no row names yet. Those that are not kept are deleted, even if this process dies.
pub struct Draft {
    project: Project,
    id: Uuid,
    _renewing: AbortOnDropHandle<()>,
}

impl Project {
    pub fn draft(&self, runtime: &Handle) -> Draft {
        let (id, pool) = (Uuid::now_v7(), self.pool.clone());
        let renewing = runtime.spawn(async move {
            loop {
                tokio::time::sleep(PATIENCE / 6).await;
                let sql = "UPDATE blobs SET delete_at = now() + $2 WHERE draft = $1 AND delete_at IS NOT NULL";
                sqlx::query(sql).bind(id).bind(PATIENCE).execute(&pool).await.ok();
            }
        });
        Draft { project: self.clone(), id, _renewing: AbortOnDropHandle::new(renewing) }
    }

    async fn note_hash(&self, key: &str, sha256: Digest) -> Result<()> {
        sqlx::query("UPDATE blobs SET sha256 = $2 WHERE key = $1")
            .bind(key)
            .bind(sha256.to_string())
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// Writes a blob that has a row.
    pub(super) async fn put_blob(&self, key: &str, bytes: Bytes) -> Result<()> {
        let hashed = bytes.clone();
        let (sha256, written) =
            tokio::join!(tokio::task::spawn_blocking(|| Digest::of(hashed)), self.blobs.put(key, bytes));
        written?;
        self.note_hash(key, sha256.map_err(Error::internal)?).await
    }

    /// Refuses a storage that is not the one which the database's other processes use. There, every upload
    /// would seem lost. The first process leaves a mark for the others to find.
    pub async fn check_storage(&self) -> Result<()> {
        let key = format!("{}/{MARK}", self.id);
        let marked =
            sqlx::query("SELECT FROM blobs WHERE key = $1").bind(&key).fetch_optional(&self.pool).await?.is_some();
        match if marked { self.blobs.read(&key).await.map(drop) } else { self.blobs.put(&key, MARK.into()).await } {
            Err(error) if error.code == Code::MissingFile => fail!(
                InvalidSettings,
                "this is not the storage that the database goes with; give every process the same storage_url. \
                 If the storage is lost for good, delete the row {key} from the table blobs"
            ),
            // A storage that is out of reach for now must not keep the process from starting.
            Err(_) => {}
            Ok(()) => {
                let sql = "INSERT INTO blobs (key, project_id) VALUES ($1, $2) ON CONFLICT DO NOTHING";
                sqlx::query(sql).bind(&key).bind(self.id).execute(&self.pool).await?;
            }
        }
        Ok(())
    }

    /// Deletes the project's blobs whose rows are gone. What cannot be deleted now is left to the janitor.
    pub async fn delete_released_blobs(&self) {
        delete_released(&self.pool, &self.blobs, Some(self.id)).await.ok();
    }
}

impl Draft {
    async fn new_key(&self) -> Result<String> {
        let key = format!("{}/{}", self.project.id, Uuid::now_v7());
        let sql = "INSERT INTO blobs (key, project_id, draft, delete_at) VALUES ($1, $2, $3, now() + $4)";
        sqlx::query(sql)
            .bind(&key)
            .bind(self.project.id)
            .bind(self.id)
            .bind(PATIENCE)
            .execute(&self.project.pool)
            .await?;
        Ok(key)
    }

    /// Gives the new blob's key.
    pub(super) async fn put(&self, bytes: Bytes) -> Result<String> {
        let key = self.new_key().await?;
        self.project.put_blob(&key, bytes).await.map(|()| key)
    }

    /// Gives the new blob's key, size and hash. It blocks.
    pub fn put_stream(&self, content: &mut dyn Read, runtime: &Handle) -> Result<(String, u64, Digest)> {
        let key = runtime.block_on(self.new_key())?;
        let (size, sha256) = self.project.blobs.put_stream(&key, content, runtime)?;
        runtime.block_on(self.project.note_hash(&key, sha256)).map(|()| (key, size, sha256))
    }

    /// In the transaction that makes the row which names them.
    pub(super) async fn keep(&self, connection: &mut PgConnection, keys: Vec<&String>) -> Result<()> {
        let keys = keys.into_iter().unique().collect_vec();
        let sql = "UPDATE blobs SET draft = NULL, delete_at = NULL WHERE draft = $1 AND key = ANY($2)";
        let kept = sqlx::query(sql).bind(self.id).bind(&keys).execute(connection).await?.rows_affected();
        ensure!(kept == keys.len() as u64, Unavailable, "the server stalled while storing the files; send them again");
        Ok(())
    }

    /// Deletes those that were not kept.
    pub async fn close(&self) {
        let sql = "UPDATE blobs SET draft = NULL WHERE draft = $1 AND delete_at IS NOT NULL";
        if sqlx::query(sql).bind(self.id).execute(&self.project.pool).await.is_ok_and(|done| done.rows_affected() > 0) {
            self.project.delete_released_blobs().await;
        }
    }
}

async fn delete_released(pool: &PgPool, blobs: &Blobs, project: Option<Uuid>) -> Result<()> {
    let sql = "SELECT key FROM blobs WHERE delete_at IS NOT NULL AND draft IS NULL AND ($1 IS NULL OR project_id = $1)
                   AND pg_try_advisory_xact_lock_shared($2)";
    let keys: Vec<String> = sqlx::query_scalar(sql).bind(project).bind(BACKUP_LOCK).fetch_all(pool).await?;
    let delete = |key: String| async move {
        blobs.delete(&key).await?;
        sqlx::query("DELETE FROM blobs WHERE key = $1").bind(key).execute(pool).await?;
        Ok::<_, Error>(())
    };
    futures::stream::iter(keys).map(Ok).try_for_each_concurrent(4, delete).await
}

impl Store {
    /// Deletes released blobs, and abandoned drafts. If this process is `alone` and has just started, all are.
    pub async fn delete_litter(&self, alone: bool) -> Result<()> {
        // Nobody could renew a draft while Postgres was down.
        let sql = "UPDATE blobs SET draft = NULL WHERE draft IS NOT NULL AND delete_at IS NOT NULL
                       AND ($1 OR greatest(delete_at, pg_postmaster_start_time() + $2) < now())";
        sqlx::query(sql).bind(alone).bind(PATIENCE).execute(&self.pool).await?;
        delete_released(&self.pool, &self.blobs, None).await
    }

    /// Removes from this process's cache what has been deleted, and what is over its limit.
    pub async fn tidy_cache(&self) -> Result<()> {
        let (cache, keys) = (self.blobs.cache.clone(), self.blobs.cache.keys());
        let sql = "SELECT cached FROM unnest($1::text[]) cached WHERE CASE split_part(cached, '/', 2)
                       WHEN 'hub' THEN NOT EXISTS (SELECT FROM projects WHERE project_id::text = split_part(cached, '/', 1))
                       ELSE NOT EXISTS (SELECT FROM blobs WHERE key = cached AND delete_at IS NULL) END";
        let deleted: Vec<String> = sqlx::query_scalar(sql).bind(keys).fetch_all(&self.pool).await?;
        let tidy = move || {
            deleted.iter().for_each(|key| _ = cache.remove(key));
            cache.make_room(0);
        };
        tokio::task::spawn_blocking(tidy).await.map_err(Error::internal)
    }
}
