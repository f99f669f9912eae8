//! A registered model, as its callers see it.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    checkpoint::{Card, Outline},
    domain::{Digest, Error, Manifest, ModelName, Result},
    store::ModelRow,
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Model)]
pub struct RegisteredModel {
    pub id: Uuid,
    pub name: ModelName,
    pub source: ModelName,
    pub digest: Digest,
    pub reference: bool,
    #[serde(flatten)]
    pub outline: Outline,
    pub files: Manifest,
    /// What it declared of itself when it was registered.
    pub card: Card,
    pub created_at: DateTime<Utc>,
}

impl TryFrom<ModelRow> for RegisteredModel {
    type Error = Error;

    fn try_from(row: ModelRow) -> Result<Self> {
        let ModelRow { id, name, source, digest, reference, manifest, outline, card, created_at } = row;
        Ok(Self {
            id,
            name,
            source,
            digest,
            reference,
            outline: serde_json::from_value(outline.0)?,
            files: manifest.0,
            card: serde_json::from_value(card.0)?,
            created_at,
        })
    }
}
