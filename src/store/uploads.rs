//! Uploaded checkpoints.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, types::Json};
use uuid::Uuid;

use super::{Draft, Page, Project};
use crate::domain::{FileEntry, Location, ModelName, Result, fail};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFile {
    #[serde(flatten)]
    pub entry: FileEntry,
    pub blob: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UploadFiles {
    pub kept: Vec<StoredFile>,
    /// Files of the model's folder that no job could read. Their names explain some errors.
    pub passed_over: Vec<String>,
}

#[derive(sqlx::FromRow)]
pub struct UploadRow {
    pub id: Uuid,
    pub files: Json<UploadFiles>,
    pub created_at: DateTime<Utc>,
}

impl Project {
    /// `draft` holds its files. If they came by tus, the parts that they came in are released.
    pub async fn keep_upload(&self, id: Uuid, files: &UploadFiles, draft: &Draft) -> Result<UploadRow> {
        let sql = "WITH parts AS (DELETE FROM resumable_parts WHERE (project_id, upload_id) = ($2, $1))
                   INSERT INTO uploads (id, project_id, files) VALUES ($1, $2, $3::json) RETURNING id, files, created_at";
        let mut transaction = self.pool.begin().await?;
        let row = sqlx::query_as(sql)
            .bind(id)
            .bind(self.id)
            .bind(serde_json::to_string(files)?)
            .fetch_one(&mut *transaction)
            .await?;
        draft.keep(&mut transaction, files.kept.iter().map(|file| &file.blob).collect()).await?;
        transaction.commit().await?;
        Ok(row)
    }

    pub async fn upload(&self, id: Uuid) -> Result<Option<UploadRow>> {
        let sql = "SELECT id, files, created_at FROM uploads WHERE (project_id, id) = ($1, $2)";
        Ok(sqlx::query_as(sql).bind(self.id).bind(id).fetch_optional(&self.pool).await?)
    }

    pub async fn uploads(&self, page: Page) -> Result<Vec<UploadRow>> {
        let sql = "SELECT id, files, created_at FROM uploads WHERE project_id = $1 AND ($2 IS NULL OR id < $2) ORDER BY id DESC LIMIT $3";
        Ok(sqlx::query_as(sql).bind(self.id).bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }

    pub(super) async fn delete_upload_row(&self, connection: &mut PgConnection, id: Uuid) -> Result<()> {
        self.refuse_if_in_use(connection, &ModelName::Upload(id).to_string()).await?;
        sqlx::query("WITH begun AS (DELETE FROM resumable_uploads WHERE (project_id, id) = ($1, $2) AND EXISTS (SELECT FROM uploads WHERE id = $2))
                     DELETE FROM uploads WHERE (project_id, id) = ($1, $2)")
            .bind(self.id)
            .bind(id)
            .execute(connection)
            .await?;
        Ok(())
    }

    /// Refused while an unfinished job needs the upload, or a registered model came from it or has no other copy.
    pub async fn delete_upload(&self, id: Uuid) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        self.delete_upload_row(&mut transaction, id).await?;
        let sql = "DELETE FROM copies WHERE project_id = $1 AND location = $2 RETURNING digest";
        let digests: Vec<String> =
            sqlx::query_scalar(sql).bind(self.id).bind(Json(Location::Upload(id))).fetch_all(&mut *transaction).await?;
        // An adapter makes a content with each base that it has been put on.
        for digest in digests {
            let sql = "WITH others AS (SELECT EXISTS (SELECT FROM copies WHERE (project_id, digest) = ($1, $2)) AS copied)
                       SELECT copied, (SELECT min(name) FROM models WHERE (project_id, digest) = ($1, $2) AND (source = $3 OR NOT copied))
                       FROM others";
            let query = sqlx::query_as(sql).bind(self.id).bind(&digest).bind(ModelName::Upload(id).to_string());
            let (copied, name): (bool, Option<String>) = query.fetch_one(&mut *transaction).await?;
            if let Some(name) = name {
                fail!(InUse, "the upload holds the files of the registered model {name}; delete the model instead");
            }
            if !copied {
                self.refuse_if_in_use(&mut transaction, &digest).await?;
            }
            self.forget_if_unused(&mut transaction, &digest).await?;
        }
        transaction.commit().await?;
        self.delete_released_blobs().await;
        Ok(())
    }
}
