//! Stored sets, each in its parsed form.

use chrono::{DateTime, Utc};
use serde_json::Value;
use sqlx::types::Json;
use uuid::Uuid;

use super::{Draft, Page, Project, StoredFile};
use crate::domain::{Code, Digest, Name, Result};

#[derive(sqlx::FromRow)]
pub struct DatasetRow {
    pub id: Uuid,
    pub name: Option<String>,
    #[sqlx(try_from = "String")]
    pub digest: Digest,
    pub summary: Json<Value>,
    pub created_at: DateTime<Utc>,
}

pub struct NewDataset<'a> {
    pub id: Uuid,
    pub kind: String,
    pub name: Option<&'a Name>,
    pub digest: Digest,
    pub summary: Value,
    /// JSON: the parsed set, or the list of its blobs if it is large.
    pub content: String,
    /// Those blobs.
    pub files: Option<(&'a Draft, &'a [StoredFile])>,
}

impl Project {
    /// Sending the same content under the same name again gives the set already stored.
    pub async fn keep_dataset(&self, set: NewDataset<'_>) -> Result<DatasetRow> {
        let sql = "INSERT INTO datasets (id, project_id, kind, name, digest, summary, content) VALUES ($1, $2, $3, $4, $5, $6::json, $7::json)
                   ON CONFLICT (project_id, kind, name) DO UPDATE SET digest = $5 WHERE datasets.digest = $5
                   RETURNING id, name, digest, summary, created_at";
        let query = sqlx::query_as(sql).bind(set.id).bind(self.id).bind(set.kind).bind(set.name.map(Name::to_string));
        let mut transaction = self.pool.begin().await?;
        let query = query.bind(set.digest.to_string()).bind(set.summary.to_string()).bind(set.content);
        let row: DatasetRow = query.fetch_optional(&mut *transaction).await?.ok_or_else(|| {
            Code::NameTaken
                .because("that name belongs to a set with other content; delete that one or choose another name")
        })?;
        if let Some((draft, files)) = set.files.filter(|_| row.id == set.id) {
            draft.keep(&mut transaction, files.iter().map(|file| &file.blob).collect()).await?;
        }
        transaction.commit().await?;
        Ok(row)
    }

    /// By id, or else by name.
    pub async fn dataset(&self, kind: &str, key: &str) -> Result<Option<DatasetRow>> {
        let sql = "SELECT id, name, digest, summary, created_at FROM datasets
                   WHERE (project_id, kind) = ($1, $2) AND (id = $4 OR name = $3) ORDER BY id = $4 DESC LIMIT 1";
        Ok(sqlx::query_as(sql)
            .bind(self.id)
            .bind(kind)
            .bind(key)
            .bind(key.parse::<Uuid>().ok())
            .fetch_optional(&self.pool)
            .await?)
    }

    pub async fn dataset_content(&self, id: Uuid) -> Result<Option<String>> {
        let sql = "SELECT content::text FROM datasets WHERE (project_id, id) = ($1, $2)";
        Ok(sqlx::query_scalar(sql).bind(self.id).bind(id).fetch_optional(&self.pool).await?)
    }

    pub async fn datasets(&self, kind: &str, page: Page) -> Result<Vec<DatasetRow>> {
        let sql = "SELECT id, name, digest, summary, created_at FROM datasets
                   WHERE (project_id, kind) = ($1, $2) AND ($3 IS NULL OR id < $3) ORDER BY id DESC LIMIT $4";
        Ok(sqlx::query_as(sql).bind(self.id).bind(kind).bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }

    pub async fn delete_dataset(&self, id: Uuid) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        self.refuse_if_in_use(&mut transaction, &id.to_string()).await?;
        sqlx::query("DELETE FROM datasets WHERE (project_id, id) = ($1, $2)")
            .bind(self.id)
            .bind(id)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        self.delete_released_blobs().await;
        Ok(())
    }
}
