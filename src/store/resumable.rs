//! Uploads that arrive in parts, through any API process.

use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use tokio::runtime::Handle;
use uuid::Uuid;

use super::Project;
use crate::domain::{Code, Result, ensure};

/// From its last part.
const LIFETIME: Duration = Duration::from_secs(86_400);

#[derive(Clone, sqlx::FromRow)]
pub struct Resumable {
    pub id: Uuid,
    #[sqlx(try_from = "i64")]
    pub length: u64,
    #[sqlx(try_from = "i64")]
    pub received: u64,
    pub metadata: Option<String>,
    pub expires_at: DateTime<Utc>,
}

impl Project {
    pub async fn begin_resumable(&self, length: u64, metadata: Option<&str>) -> Result<Resumable> {
        let sql = "INSERT INTO resumable_uploads (id, project_id, length, metadata, expires_at) VALUES ($1, $2, $3, $4, now() + $5)
                   RETURNING id, length, received, metadata, expires_at";
        let query =
            sqlx::query_as(sql).bind(Uuid::now_v7()).bind(self.id).bind(length as i64).bind(metadata).bind(LIFETIME);
        Ok(query.fetch_one(&self.pool).await?)
    }

    pub async fn resumable(&self, id: Uuid) -> Result<Resumable> {
        let sql = "SELECT id, length, metadata, expires_at,
                       CASE WHEN EXISTS (SELECT FROM uploads WHERE (project_id, id) = ($1, $2)) THEN length ELSE received END AS received
                   FROM resumable_uploads WHERE (project_id, id) = ($1, $2) AND expires_at > now()";
        let found = sqlx::query_as(sql).bind(self.id).bind(id).fetch_optional(&self.pool).await?;
        found.ok_or_else(|| Code::NotFound.because(format!("there is no resumable upload {id}; it may have expired")))
    }

    /// Adds the next part, unless another request has added one meanwhile.
    pub async fn append_part(&self, upload: &mut Resumable, part: Bytes) -> Result<()> {
        let (draft, start, size) = (self.draft(&Handle::current()), upload.received as i64, part.len() as u64);
        let append = async {
            let blob = draft.put(part).await?;
            let sql = "WITH moved AS (
                           UPDATE resumable_uploads SET received = $3 + $4, expires_at = now() + $6
                           WHERE (project_id, id, received) = ($1, $2, $3) RETURNING id
                       ) INSERT INTO resumable_parts (project_id, upload_id, start, blob) SELECT $1, id, $3, $5 FROM moved";
            let mut transaction = self.pool.begin().await?;
            let query =
                sqlx::query(sql).bind(self.id).bind(upload.id).bind(start).bind(size as i64).bind(&blob).bind(LIFETIME);
            let added = query.execute(&mut *transaction).await?.rows_affected();
            ensure!(added > 0, OffsetMismatch, "another request has changed the upload; ask for its offset with HEAD");
            draft.keep(&mut transaction, vec![&blob]).await?;
            Ok(transaction.commit().await?)
        };
        let outcome: Result<()> = append.await;
        draft.close().await;
        outcome.map(|()| (upload.received, upload.expires_at) = (upload.received + size, Utc::now() + LIFETIME))
    }

    /// The blobs of the parts before the one that `upload` is waiting for, in order.
    pub async fn parts(&self, upload: &Resumable) -> Result<Vec<String>> {
        let sql =
            "SELECT blob FROM resumable_parts WHERE (project_id, upload_id) = ($1, $2) AND start < $3 ORDER BY start";
        Ok(sqlx::query_scalar(sql)
            .bind(self.id)
            .bind(upload.id)
            .bind(upload.received as i64)
            .fetch_all(&self.pool)
            .await?)
    }

    pub async fn delete_resumable(&self, id: Uuid) -> Result<()> {
        sqlx::query("DELETE FROM resumable_uploads WHERE (project_id, id) = ($1, $2)")
            .bind(self.id)
            .bind(id)
            .execute(&self.pool)
            .await?;
        self.delete_released_blobs().await;
        Ok(())
    }
}
