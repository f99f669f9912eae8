//! Webhooks, and the deliveries that are owed to them.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Page, Project, Store};
use crate::domain::{Code, Result};

const MAX_WEBHOOKS: i64 = 20;

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema, strum::Display, strum::VariantArray)]
pub enum WebhookEvent {
    #[serde(rename = "job.succeeded")]
    #[strum(to_string = "job.succeeded")]
    Succeeded,
    #[serde(rename = "job.failed")]
    #[strum(to_string = "job.failed")]
    Failed,
    #[serde(rename = "job.cancelled")]
    #[strum(to_string = "job.cancelled")]
    Cancelled,
}

#[derive(Serialize, ToSchema, sqlx::FromRow)]
pub struct Webhook {
    pub id: Uuid,
    pub url: String,
    #[sqlx(json)]
    pub events: Vec<WebhookEvent>,
    pub created_at: DateTime<Utc>,
}

#[derive(Serialize, ToSchema, sqlx::FromRow)]
pub struct Delivery {
    /// Its `webhook-id`, the same in every attempt.
    pub id: Uuid,
    #[schema(value_type = Object)]
    pub payload: serde_json::Value,
    pub attempts: i32,
    /// Null once it has been delivered or given up.
    pub next_attempt_at: Option<DateTime<Utc>>,
    pub delivered_at: Option<DateTime<Utc>>,
    pub last_error: Option<String>,
    pub created_at: DateTime<Utc>,
}

/// A delivery that this process is to attempt now.
#[derive(sqlx::FromRow)]
pub struct Due {
    pub id: Uuid,
    pub payload: String,
    /// This one included.
    pub attempts: i32,
    pub url: String,
    pub secret: Vec<u8>,
}

impl Project {
    pub async fn keep_webhook(&self, url: &str, events: &[WebhookEvent], secret: &[u8]) -> Result<Webhook> {
        let sql = "INSERT INTO webhooks (id, project_id, url, events, secret) SELECT $1, $2, $3, $4, $5
                   WHERE (SELECT count(*) FROM webhooks WHERE project_id = $2) < $6 RETURNING id, url, to_json(events) AS events, created_at";
        let events: Vec<_> = events.iter().map(WebhookEvent::to_string).collect();
        let query = sqlx::query_as(sql)
            .bind(Uuid::now_v7())
            .bind(self.id)
            .bind(url)
            .bind(events)
            .bind(secret)
            .bind(MAX_WEBHOOKS);
        let kept = query.fetch_optional(&self.pool).await?;
        kept.ok_or_else(|| {
            Code::TooLarge.because(format!("a project may have {MAX_WEBHOOKS} webhooks; delete one first"))
        })
    }

    pub async fn webhook(&self, id: Uuid) -> Result<Webhook> {
        let sql =
            "SELECT id, url, to_json(events) AS events, created_at FROM webhooks WHERE (project_id, id) = ($1, $2)";
        let found = sqlx::query_as(sql).bind(self.id).bind(id).fetch_optional(&self.pool).await?;
        found.ok_or_else(|| Code::NotFound.because(format!("there is no webhook {id}")))
    }

    pub async fn webhooks(&self, page: Page) -> Result<Vec<Webhook>> {
        let sql = "SELECT id, url, to_json(events) AS events, created_at FROM webhooks
                   WHERE project_id = $1 AND ($2 IS NULL OR id < $2) ORDER BY id DESC LIMIT $3";
        Ok(sqlx::query_as(sql).bind(self.id).bind(page.after).bind(page.limit).fetch_all(&self.pool).await?)
    }

    pub async fn delete_webhook(&self, id: Uuid) -> Result<()> {
        sqlx::query("DELETE FROM webhooks WHERE (project_id, id) = ($1, $2)")
            .bind(self.id)
            .bind(id)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub async fn deliveries(&self, webhook: Uuid, page: Page) -> Result<Vec<Delivery>> {
        let sql = "SELECT id, payload, attempts, next_attempt_at, delivered_at, last_error, created_at FROM deliveries
                   WHERE (project_id, webhook_id) = ($1, $2) AND ($3 IS NULL OR id < $3) ORDER BY id DESC LIMIT $4";
        Ok(sqlx::query_as(sql)
            .bind(self.id)
            .bind(webhook)
            .bind(page.after)
            .bind(page.limit)
            .fetch_all(&self.pool)
            .await?)
    }
}

impl Store {
    /// Takes up to `count`, which become due again after `lease` unless they are settled. Projects take
    /// turns, so that one whose receiver hangs does not hold up the others.
    pub async fn take_deliveries(&self, count: usize, lease: Duration) -> Result<Vec<Due>> {
        let sql = "WITH due AS (
                       SELECT id FROM deliveries JOIN (
                           SELECT id, row_number() OVER (PARTITION BY project_id ORDER BY next_attempt_at) AS turn
                           FROM deliveries WHERE next_attempt_at <= now()
                       ) waiting USING (id) WHERE next_attempt_at <= now() ORDER BY turn, random() LIMIT $1 FOR UPDATE OF deliveries SKIP LOCKED
                   )
                   UPDATE deliveries d SET attempts = attempts + 1, next_attempt_at = now() + $2 FROM due, webhooks w
                   WHERE d.id = due.id AND w.id = d.webhook_id RETURNING d.id, payload::text, attempts, url, secret";
        Ok(sqlx::query_as(sql).bind(count as i64).bind(lease).fetch_all(&self.pool).await?)
    }

    /// With an error and no `retry_in`, it is given up.
    pub async fn settle_delivery(&self, id: Uuid, error: Option<&str>, retry_in: Option<Duration>) -> Result<()> {
        let sql = "UPDATE deliveries SET last_error = $2, next_attempt_at = now() + $3, delivered_at = CASE WHEN $2 IS NULL THEN now() END
                   WHERE id = $1 AND delivered_at IS NULL";
        sqlx::query(sql).bind(id).bind(error).bind(retry_in).execute(&self.pool).await?;
        Ok(())
    }
}
