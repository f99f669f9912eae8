//! The workers, their devices and their resident models.

use axum::{Extension, Json, extract::State, http::StatusCode};
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{App, extract::Path, models::find};
use crate::{
    domain::{Digest, ModelName, Result, Scope},
    store::{KeyRow, LaneLoad, Project, WorkerRow, tag},
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_system))
        .routes(routes!(pin_model, unpin_model))
        .routes(routes!(evict_model))
}

/// Jobs and models are those of the key's own project.
#[derive(Serialize, ToSchema)]
struct System {
    version: &'static str,
    queue: Vec<LaneLoad>,
    workers: Vec<Worker>,
    pinned: Vec<Digest>,
}

#[derive(Serialize, ToSchema)]
struct Worker {
    id: Uuid,
    host: String,
    device: String,
    /// The type in which it multiplies matrices.
    precision: String,
    started_at: DateTime<Utc>,
    seen_at: DateTime<Utc>,
    jobs: Vec<Uuid>,
    memory: Memory,
    resident: Vec<ResidentModel>,
}

#[derive(Serialize, ToSchema)]
struct Memory {
    /// Shown only to an operator, as is `device_free_bytes`, since they would tell of other projects' models.
    process_bytes: Option<u64>,
    resident_bytes: u64,
    /// What all resident models may take: of the GPU's memory, if it is one.
    budget_bytes: u64,
    device_free_bytes: Option<u64>,
    device_total_bytes: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct ResidentModel {
    /// The name under which it was loaded.
    model: ModelName,
    digest: Digest,
    bytes: u64,
    pinned: bool,
}

impl Worker {
    fn new(row: WorkerRow, project: Uuid, pinned: &[Digest], to_an_operator: bool) -> Self {
        let WorkerRow { id, status: sqlx::types::Json(status), jobs, evictions, started_at, seen_at } = row;
        let own = status
            .resident
            .into_iter()
            .filter(|held| held.project == project && !evictions.contains(&tag(project, held.digest)));
        let resident: Vec<_> = own
            .map(|held| ResidentModel {
                pinned: pinned.contains(&held.digest),
                model: held.model,
                digest: held.digest,
                bytes: held.bytes,
            })
            .collect();
        let (free, total) = status.device_bytes.unzip();
        let memory = Memory {
            process_bytes: to_an_operator.then_some(status.process_bytes),
            resident_bytes: resident.iter().map(|held| held.bytes).sum(),
            budget_bytes: status.budget_bytes,
            device_free_bytes: free.filter(|_| to_an_operator),
            device_total_bytes: total,
        };
        Self {
            id,
            host: status.host,
            device: status.device,
            precision: status.precision,
            started_at,
            seen_at,
            jobs,
            memory,
            resident,
        }
    }
}

/// Show the queue, and each worker's device, memory and resident models.
#[utoipa::path(get, path = "/v1/system", tag = "system", responses((status = 200, description = "The state", body = System)))]
async fn get_system(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Extension(key): Extension<KeyRow>,
) -> Result<Json<System>> {
    let (queue, workers, pinned) =
        tokio::try_join!(app.store.load(Some(project.id)), project.workers(), project.pinned_models())?;
    let workers =
        workers.into_iter().map(|row| Worker::new(row, project.id, &pinned, key.allows(Scope::Operator))).collect();
    Ok(Json(System { version: env!("CARGO_PKG_VERSION"), queue, workers, pinned }))
}

/// A model that has been read need not be registered to be named by its digest.
async fn digest_of(project: &Project, model: &ModelName) -> Result<Digest> {
    match model {
        ModelName::Content(digest) if project.content(*digest).await?.is_some() => Ok(*digest),
        _ => Ok(find(project, model).await?.digest),
    }
}

/// Pin a model, by name or digest: once a worker has loaded it, no other model takes its place.
#[utoipa::path(put, path = "/v1/system/pins/{model}", tag = "system", params(("model" = String, Path)), responses((status = 204, description = "Pinned")))]
async fn pin_model(Extension(project): Extension<Project>, Path(model): Path<ModelName>) -> Result<StatusCode> {
    project.set_pinned(digest_of(&project, &model).await?, true).await.map(|()| StatusCode::NO_CONTENT)
}

/// Unpin a model.
#[utoipa::path(delete, path = "/v1/system/pins/{model}", tag = "system", params(("model" = String, Path)), responses((status = 204, description = "Unpinned")))]
async fn unpin_model(Extension(project): Extension<Project>, Path(model): Path<ModelName>) -> Result<StatusCode> {
    project.set_pinned(digest_of(&project, &model).await?, false).await.map(|()| StatusCode::NO_CONTENT)
}

/// Evict a model from every worker, pinned or not. A job that is using it goes on.
#[utoipa::path(delete, path = "/v1/system/resident/{model}", tag = "system", params(("model" = String, Path)), responses((status = 204, description = "Evicted")))]
async fn evict_model(Extension(project): Extension<Project>, Path(model): Path<ModelName>) -> Result<StatusCode> {
    project.evict(digest_of(&project, &model).await?).await.map(|()| StatusCode::NO_CONTENT)
}
