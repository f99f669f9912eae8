//! Webhooks: where to say that a job has ended.

use axum::{
    Extension, Json,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use strum::VariantArray;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Body, Path, Query},
    page::{List, Paging},
};
use crate::{
    domain::{Code, Result, ensure},
    jobs::webhooks::secret_text,
    store::{Delivery, Project, Webhook, WebhookEvent},
};

const MAX_URL_BYTES: usize = 2000;

pub fn routes() -> OpenApiRouter<App> {
    let router = OpenApiRouter::new().routes(routes!(create_webhook, list_webhooks));
    router.routes(routes!(get_webhook, delete_webhook)).routes(routes!(list_deliveries))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct WebhookRequest {
    /// At an address that the operator allows.
    url: String,
    /// By default all.
    events: Option<Vec<WebhookEvent>>,
}

#[derive(Serialize, ToSchema)]
struct NewWebhook {
    #[serde(flatten)]
    about: Webhook,
    /// For any Standard Webhooks library. Shown only now.
    secret: String,
}

/// Add a webhook.
#[utoipa::path(post, path = "/v1/webhooks", tag = "webhooks", request_body = WebhookRequest, responses((status = 201, description = "The webhook", body = NewWebhook)))]
async fn create_webhook(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Body(request): Body<WebhookRequest>,
) -> Result<impl IntoResponse> {
    let (events, secret) = (request.events.as_deref().unwrap_or(WebhookEvent::VARIANTS), rand::random::<[u8; 32]>());
    ensure!((1..=3).contains(&events.len()), InvalidRequest, "events takes one to three kinds; leave it out for all");
    ensure!(request.url.len() <= MAX_URL_BYTES, TooLarge, "url is over the limit of {MAX_URL_BYTES} bytes");
    let url: url::Url =
        request.url.parse().map_err(|error| Code::InvalidRequest.because(format!("url is not valid: {error}")))?;
    app.webhooks.check(&url).await?;
    let about = project.keep_webhook(url.as_str(), events, &secret).await?;
    let headers =
        [(header::LOCATION, format!("/v1/webhooks/{}", about.id)), (header::CACHE_CONTROL, "no-store".into())];
    Ok((StatusCode::CREATED, headers, Json(NewWebhook { about, secret: secret_text(&secret) })))
}

/// List webhooks.
#[utoipa::path(get, path = "/v1/webhooks", tag = "webhooks", params(Paging), responses((status = 200, description = "A page", body = List<Webhook>)))]
async fn list_webhooks(
    Extension(project): Extension<Project>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Webhook>>> {
    paging.list(|webhook: &Webhook| webhook.id, |page| project.webhooks(page)).await.map(Json)
}

/// Read a webhook.
#[utoipa::path(get, path = "/v1/webhooks/{id}", tag = "webhooks", params(("id" = Uuid, Path)), responses((status = 200, description = "The webhook", body = Webhook)))]
async fn get_webhook(Extension(project): Extension<Project>, Path(id): Path<Uuid>) -> Result<Json<Webhook>> {
    project.webhook(id).await.map(Json)
}

/// Delete a webhook, and what has not been delivered to it.
#[utoipa::path(delete, path = "/v1/webhooks/{id}", tag = "webhooks", params(("id" = Uuid, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_webhook(Extension(project): Extension<Project>, Path(id): Path<Uuid>) -> Result<StatusCode> {
    project.delete_webhook(project.webhook(id).await?.id).await.map(|()| StatusCode::NO_CONTENT)
}

/// List a webhook's deliveries of the last 30 days.
#[utoipa::path(
    get, path = "/v1/webhooks/{id}/deliveries", tag = "webhooks", params(("id" = Uuid, Path), Paging),
    responses((status = 200, description = "A page", body = List<Delivery>))
)]
async fn list_deliveries(
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Delivery>>> {
    project.webhook(id).await?;
    paging.list(|delivery: &Delivery| delivery.id, |page| project.deliveries(id, page)).await.map(Json)
}
