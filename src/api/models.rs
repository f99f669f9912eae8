//! Registered models.

use axum::{Extension, Json, http::StatusCode};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Path, Prefer, Query, Repetition},
    page::{List, Paging},
    submit::{Submission, Submitted},
    uploads::{Archive, UploadForm},
};
use crate::{
    domain::{Code, Depth, Label, ModelName, Name, Result},
    jobs::model::ModelRequest,
    library::RegisteredModel,
    store::{ModelRow, Project},
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(register_model, list_models)).routes(routes!(get_model, delete_model))
}

/// The fields of the JSON request, for when the body is a checkpoint.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the options")]
struct UploadOptions {
    name: Option<Name>,
    reference: Option<bool>,
    depth: Option<Depth>,
    label: Option<Label>,
}

/// Register a model. The job's result is the model.
///
/// The body is JSON, or else the checkpoint itself, with the options in the query string or the form.
#[utoipa::path(
    post, path = "/v1/models", tag = "models", params(Prefer, Repetition, UploadOptions), responses(Submitted),
    request_body(content((ModelRequest = "application/json"), (UploadForm = "multipart/form-data"), (Archive = "application/octet-stream")))
)]
async fn register_model(submission: Submission) -> Result<Submitted> {
    submission.json_or_checkpoint::<ModelRequest>("source").await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ModelQuery {
    /// Only the library's references, or only the others.
    reference: Option<bool>,
    cursor: Option<Uuid>,
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

/// List registered models.
#[utoipa::path(get, path = "/v1/models", tag = "models", params(ModelQuery), responses((status = 200, description = "A page", body = List<RegisteredModel>)))]
async fn list_models(
    Extension(project): Extension<Project>,
    Query(query): Query<ModelQuery>,
) -> Result<Json<List<RegisteredModel>>> {
    let rows = Paging { cursor: query.cursor, limit: query.limit }
        .list(|row: &ModelRow| row.id, |page| project.models(query.reference, page))
        .await?;
    Ok(Json(rows.try_map(TryFrom::try_from)?))
}

pub(super) async fn find(project: &Project, key: &ModelName) -> Result<ModelRow> {
    project
        .model(&key.to_string())
        .await?
        .ok_or_else(|| Code::ModelNotFound.because(format!("no registered model has the id, name or digest {key}")))
}

/// Read a model by id, name or digest.
#[utoipa::path(get, path = "/v1/models/{model}", tag = "models", params(("model" = String, Path)), responses((status = 200, description = "The model", body = RegisteredModel)))]
async fn get_model(
    Extension(project): Extension<Project>,
    Path(key): Path<ModelName>,
) -> Result<Json<RegisteredModel>> {
    Ok(Json(find(&project, &key).await?.try_into()?))
}

/// Delete a model's name and, with its last name, its fingerprint and uploaded files. Results stay whole.
#[utoipa::path(delete, path = "/v1/models/{model}", tag = "models", params(("model" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_model(Extension(project): Extension<Project>, Path(key): Path<ModelName>) -> Result<StatusCode> {
    project.delete_model(&find(&project, &key).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}
