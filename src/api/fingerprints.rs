//! Fingerprints as files, so that a reference can be used without its weights.

use axum::{
    Extension, Json,
    extract::{Request, State},
    http::{StatusCode, header},
    response::IntoResponse,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    App,
    extract::{Path, Query},
    models::find,
    receive,
    uploads::Archive,
};
use crate::{
    domain::{Error, ModelName, Name, Result},
    library::{
        RegisteredModel,
        exchange::{Import, export},
    },
    store::Project,
};

/// That of a 405B model takes 1.7 GB.
const MAX_BYTES: usize = 2 << 30;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(export_fingerprint)).routes(routes!(import_fingerprint))
}

/// Download a reference's fingerprint, as a safetensors file.
#[utoipa::path(
    get, path = "/v1/models/{model}/fingerprint", tag = "models", params(("model" = String, Path)),
    responses((status = 200, description = "The file", content((Archive = "application/octet-stream"))))
)]
async fn export_fingerprint(
    Extension(project): Extension<Project>,
    Path(key): Path<ModelName>,
) -> Result<impl IntoResponse> {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment; filename=\"fingerprint.safetensors\""),
    ];
    Ok((headers, export(&project, &find(&project, &key).await?).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Naming {
    name: Name,
}

/// Add an exported fingerprint to the library, as a reference with no weights.
#[utoipa::path(
    post, path = "/v1/fingerprints", tag = "models", params(Naming),
    request_body(content((Archive = "application/octet-stream"))),
    responses((status = 201, description = "The reference", body = RegisteredModel))
)]
async fn import_fingerprint(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Query(Naming { name }): Query<Naming>,
    request: Request,
) -> Result<(StatusCode, Json<RegisteredModel>)> {
    let _slot = app.limits.import_slot(project.id)?;
    let bytes = receive::whole(&app, request, MAX_BYTES).await?;
    let import = tokio::task::spawn_blocking(|| Import::read(bytes.into())).await.map_err(Error::internal)??;
    Ok((StatusCode::CREATED, Json(import.register(&project, name).await?.try_into()?)))
}
