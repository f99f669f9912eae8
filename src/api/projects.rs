//! Projects, for the operator.

use axum::{
    Extension, Json,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    App,
    extract::{Body, Path, Query},
    keys::{KeyRequest, NewKey, issue},
    page::{List, Paging},
};
use crate::{
    domain::{Name, Result},
    store::{KeyRow, ProjectRow},
};

pub fn routes() -> OpenApiRouter<App> {
    let router = OpenApiRouter::new().routes(routes!(create_project, list_projects));
    router.routes(routes!(get_project, delete_project)).routes(routes!(create_project_key))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ProjectRequest {
    name: Name,
    /// Whether it may read `file:` models. All projects that may see the same folders.
    #[serde(default)]
    model_roots: bool,
}

/// Make a project.
#[utoipa::path(post, path = "/v1/projects", tag = "access", request_body = ProjectRequest, responses((status = 201, description = "The project", body = ProjectRow)))]
async fn create_project(State(app): State<App>, Body(request): Body<ProjectRequest>) -> Result<impl IntoResponse> {
    let project = app.store.create_project(&request.name, request.model_roots).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/projects/{}", project.id))], Json(project)))
}

/// List projects.
#[utoipa::path(get, path = "/v1/projects", tag = "access", params(Paging), responses((status = 200, description = "A page", body = List<ProjectRow>)))]
async fn list_projects(State(app): State<App>, Query(paging): Query<Paging>) -> Result<Json<List<ProjectRow>>> {
    paging.list(|project: &ProjectRow| project.id, |page| app.store.projects(page)).await.map(Json)
}

/// Read a project by id or name.
#[utoipa::path(get, path = "/v1/projects/{project}", tag = "access", params(("project" = String, Path)), responses((status = 200, description = "The project", body = ProjectRow)))]
async fn get_project(State(app): State<App>, Path(key): Path<Name>) -> Result<Json<ProjectRow>> {
    app.store.find_project(&key.to_string()).await.map(Json)
}

/// Delete a project with its keys, models, sets, jobs, files and audit log.
#[utoipa::path(delete, path = "/v1/projects/{project}", tag = "access", params(("project" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_project(State(app): State<App>, Path(key): Path<Name>) -> Result<StatusCode> {
    app.store.project(app.store.find_project(&key.to_string()).await?).delete().await.map(|()| StatusCode::NO_CONTENT)
}

/// Make a key of a project. That project's audit log records it too.
#[utoipa::path(
    post, path = "/v1/projects/{project}/keys", tag = "access", params(("project" = String, Path)), request_body = KeyRequest,
    responses((status = 201, description = "The key", body = NewKey))
)]
async fn create_project_key(
    State(app): State<App>,
    Extension(maker): Extension<KeyRow>,
    Path(key): Path<Name>,
    Body(request): Body<KeyRequest>,
) -> Result<Response> {
    let project = app.store.project(app.store.find_project(&key.to_string()).await?);
    let act = project.begin_act(Some(&maker), "POST", "/v1/keys").await?;
    let mut response = issue(&project, &maker, request).await.into_response();
    // The operator's own key could not read that address.
    let location = response.headers_mut().remove(header::LOCATION);
    act.end(response.status().as_u16(), location.as_ref().and_then(|location| location.to_str().ok())).await;
    Ok(response)
}
