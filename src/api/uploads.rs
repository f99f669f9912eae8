//! Uploaded checkpoints.

use axum::{
    Extension, Json,
    extract::{Request, State},
    http::{StatusCode, header},
    response::IntoResponse,
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Path, Query},
    page::{List, Paging},
    receive::{self, Received},
};
use crate::{
    domain::{Code, FileEntry, ModelName, Result, ensure, fail},
    store::{Project, UploadRow},
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(create_upload, list_uploads)).routes(routes!(get_upload, delete_upload))
}

/// One `file` part for each file.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the form")]
pub struct UploadForm {
    file: Vec<Archive>,
}

/// A file's bytes. As a whole checkpoint: a tar, tar.gz, tar.zst or zip.
#[derive(ToSchema)]
#[schema(as = Binary, value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes the body")]
pub struct Archive(Vec<u8>);

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub id: Uuid,
    /// How a request names it.
    pub model: ModelName,
    pub files: Vec<FileEntry>,
    pub created_at: DateTime<Utc>,
}

impl From<UploadRow> for Upload {
    fn from(UploadRow { id, files, created_at }: UploadRow) -> Self {
        Self {
            id,
            model: ModelName::Upload(id),
            files: files.0.kept.into_iter().map(|file| file.entry).collect(),
            created_at,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoOptions {}

/// Store a checkpoint, for later jobs to name as `upload:ID`.
#[utoipa::path(
    post, path = "/v1/uploads", tag = "uploads", responses((status = 201, description = "Stored", body = Upload)),
    request_body(content((UploadForm = "multipart/form-data"), (Archive = "application/octet-stream")))
)]
async fn create_upload(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    _: Query<NoOptions>,
    request: Request,
) -> Result<impl IntoResponse> {
    let _slot = app.limits.upload_slot(project.id)?;
    let Received::Files(checkpoint) = receive::json_or_files(&app, request).await? else {
        fail!(BadUpload, "the body is not a multipart form, tar, tar.gz, tar.zst or zip")
    };
    let (upload, fields) = checkpoint.store(&app, project.clone(), Uuid::now_v7()).await?;
    if !fields.is_empty() {
        project.delete_upload(upload.id).await?;
    }
    ensure!(
        fields.is_empty(),
        InvalidRequest,
        "an upload takes no options, and the form has the field {:?}",
        fields[0].0
    );
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/uploads/{}", upload.id))], Json(Upload::from(upload))))
}

/// List uploads.
#[utoipa::path(get, path = "/v1/uploads", tag = "uploads", params(Paging), responses((status = 200, description = "A page", body = List<Upload>)))]
async fn list_uploads(
    Extension(project): Extension<Project>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Upload>>> {
    Ok(Json(paging.list(|row: &UploadRow| row.id, |page| project.uploads(page)).await?.try_map(|row| Ok(row.into()))?))
}

async fn find(project: &Project, id: Uuid) -> Result<UploadRow> {
    project.upload(id).await?.ok_or_else(|| Code::NotFound.because(format!("there is no upload {id}")))
}

/// Read an upload's list of files.
#[utoipa::path(get, path = "/v1/uploads/{id}", tag = "uploads", params(("id" = Uuid, Path)), responses((status = 200, description = "The upload", body = Upload)))]
async fn get_upload(Extension(project): Extension<Project>, Path(id): Path<Uuid>) -> Result<Json<Upload>> {
    Ok(Json(find(&project, id).await?.into()))
}

/// Delete an upload's files.
#[utoipa::path(delete, path = "/v1/uploads/{id}", tag = "uploads", params(("id" = Uuid, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_upload(Extension(project): Extension<Project>, Path(id): Path<Uuid>) -> Result<StatusCode> {
    project.delete_upload(find(&project, id).await?.id).await?;
    Ok(StatusCode::NO_CONTENT)
}
