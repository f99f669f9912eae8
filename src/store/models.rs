//! Registered models: names for contents.

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use uuid::Uuid;

use super::{Page, Project, parsed};
use crate::domain::{Code, Digest, Error, Location, Manifest, ModelName, Result};

#[derive(sqlx::FromRow)]
pub struct ModelRow {
    pub id: Uuid,
    #[sqlx(try_from = "String")]
    pub name: ModelName,
    #[sqlx(try_from = "String")]
    pub source: ModelName,
    #[sqlx(try_from = "String")]
    pub digest: Digest,
    pub reference: bool,
    pub manifest: Json<Manifest>,
    pub outline: Json<serde_json::Value>,
    pub card: Json<serde_json::Value>,
    pub created_at: DateTime<Utc>,
}

macro_rules! select_models {
    ($rest:literal) => {
        concat!(
            "SELECT m.id, m.name, m.source, digest, m.reference, c.manifest, c.outline, m.card, m.created_at
             FROM models m JOIN contents c USING (project_id, digest) WHERE project_id = $1 ",
            $rest
        )
    };
}

impl Project {
    /// By id, name or digest, in that order.
    pub async fn model(&self, key: &str) -> Result<Option<ModelRow>> {
        let sql = select_models!(
            "AND (m.id = $3 OR $2 IN (m.name, digest)) ORDER BY m.id = $3 DESC, m.name = $2 DESC, m.id LIMIT 1"
        );
        Ok(sqlx::query_as(sql)
            .bind(self.id)
            .bind(key)
            .bind(key.parse::<Uuid>().ok())
            .fetch_optional(&self.pool)
            .await?)
    }

    /// The source and the card that this content was registered with under this name, or else by its digest.
    pub async fn registration(&self, name: &ModelName, digest: Digest) -> Result<Option<(ModelName, String)>> {
        let sql = "SELECT source, card::text FROM models WHERE (project_id, digest) = ($1, $2) AND $3 IN (name, digest, id::text) ORDER BY id LIMIT 1";
        let query = sqlx::query_as(sql).bind(self.id).bind(digest.to_string()).bind(name.to_string());
        query.fetch_optional(&self.pool).await?.map(|(source, card)| Ok((parsed(source)?, card))).transpose()
    }

    pub async fn models(&self, reference: Option<bool>, page: Page) -> Result<Vec<ModelRow>> {
        let sql = select_models!(
            "AND ($2 IS NULL OR m.reference = $2) AND ($3 IS NULL OR m.id < $3) ORDER BY m.id DESC LIMIT $4"
        );
        Ok(sqlx::query_as(sql)
            .bind(self.id)
            .bind(reference)
            .bind(page.after)
            .bind(page.limit)
            .fetch_all(&self.pool)
            .await?)
    }

    /// The library: each reference's content once, under its oldest name. A chosen name goes before a source.
    pub async fn references(&self) -> Result<Vec<(ModelName, Digest)>> {
        let sql = "SELECT name, digest FROM (
                       SELECT DISTINCT ON (digest) id, name, digest FROM models WHERE project_id = $1 AND reference ORDER BY digest, name = source, id
                   ) distinct_contents ORDER BY id";
        let rows: Vec<(String, String)> = sqlx::query_as(sql).bind(self.id).fetch_all(&self.pool).await?;
        rows.into_iter().map(|(name, digest)| Ok((parsed(name)?, parsed(digest)?))).collect()
    }

    /// A name that is only the source follows the source when its content changes. A chosen name never moves.
    /// With `reference` left out, a model already registered keeps its place in or out of the library.
    pub async fn register(
        &self,
        name: &ModelName,
        source: &ModelName,
        digest: Digest,
        reference: Option<bool>,
        card: String,
    ) -> Result<ModelRow> {
        let sql = "INSERT INTO models (id, project_id, name, source, digest, reference, card) VALUES ($1, $2, $3, $4, $5, coalesce($6, false), $7::json)
                   ON CONFLICT (project_id, name) DO UPDATE SET digest = $5, reference = coalesce($6, models.reference), card = $7::json
                   WHERE models.digest = $5 OR $3 = $4 RETURNING id";
        let query =
            sqlx::query_scalar(sql).bind(Uuid::now_v7()).bind(self.id).bind(name.to_string()).bind(source.to_string());
        let id: Option<Uuid> =
            query.bind(digest.to_string()).bind(reference).bind(card).fetch_optional(&self.pool).await?;
        let id = id.ok_or_else(|| {
            Code::NameTaken.because(format!(
                "the name {name} belongs to a model with other content; delete that one or choose another name"
            ))
        })?;
        self.model(&id.to_string()).await?.ok_or_else(|| Error::internal("the model was deleted as it was registered"))
    }

    /// With a content's last name go its fingerprint, its subspaces and the upload that it was registered from.
    pub async fn delete_model(&self, model: &ModelRow) -> Result<()> {
        let digest = model.digest.to_string();
        let mut transaction = self.pool.begin().await?;
        self.refuse_if_in_use(&mut transaction, &digest).await?;
        sqlx::query("DELETE FROM models WHERE (project_id, id) = ($1, $2)")
            .bind(self.id)
            .bind(model.id)
            .execute(&mut *transaction)
            .await?;
        // Other uploads of the same content are somebody's evidence, and stay.
        let own_upload = if let ModelName::Upload(id) = model.source { Some(id) } else { None };
        let sql =
            "DELETE FROM copies WHERE (project_id, digest) = ($1, $2) AND (NOT location ? 'upload' OR location = $3)
                   AND NOT EXISTS (SELECT FROM models WHERE (project_id, digest) = ($1, $2)) RETURNING location";
        let query =
            sqlx::query_scalar(sql).bind(self.id).bind(&digest).bind(own_upload.map(|id| Json(Location::Upload(id))));
        for Json(copy) in query.fetch_all(&mut *transaction).await? {
            if let Location::Upload(id) = copy {
                self.delete_upload_row(&mut transaction, id).await?;
            }
        }
        self.forget_if_unused(&mut transaction, &digest).await?;
        transaction.commit().await?;
        self.delete_released_blobs().await;
        Ok(())
    }
}
