//! Whether the service is up.

use axum::{Json, extract::State};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::App;
use crate::domain::Result;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(readiness))
}

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
}

/// The process is alive.
#[utoipa::path(get, path = "/healthz", tag = "service", security(()), responses((status = 200, description = "Alive", body = Health)))]
async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// The database answers.
#[utoipa::path(get, path = "/readyz", tag = "service", security(()), responses((status = 200, description = "Ready", body = Health)))]
async fn readiness(State(app): State<App>) -> Result<Json<Health>> {
    app.store.ping().await?;
    Ok(health().await)
}
