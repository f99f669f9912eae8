//! A project's keys.

use axum::{
    Extension, Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Body, Path, Query},
    page::{List, Paging},
};
use crate::{
    domain::{Name, Result, Scope, ensure},
    store::{KeyRow, OWN_KEYS, Project, new_key},
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_own_key))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(get_key, revoke_key))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyRequest {
    /// Who holds it, as the audit log is to say.
    name: Name,
    #[schema(min_items = 1)]
    scopes: Vec<Scope>,
    /// By default, and at the latest, when the key that makes it expires.
    expires_at: Option<DateTime<Utc>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct NewKey {
    #[serde(flatten)]
    about: KeyRow,
    /// Shown only now.
    key: String,
}

#[derive(Serialize, ToSchema)]
struct OwnKey {
    #[serde(flatten)]
    about: KeyRow,
    project: String,
}

/// Show the key that is sent, and its project.
#[utoipa::path(get, path = "/v1/key", tag = "access", responses((status = 200, description = "The key", body = OwnKey)))]
async fn get_own_key(Extension(project): Extension<Project>, Extension(about): Extension<KeyRow>) -> Json<OwnKey> {
    Json(OwnKey { about, project: project.name })
}

/// A key never does more, or lasts longer, than the one that made it.
pub(super) async fn issue(project: &Project, maker: &KeyRow, request: KeyRequest) -> Result<Response> {
    let (KeyRequest { scopes, expires_at, .. }, name, key) = (&request, request.name.to_string(), new_key());
    ensure!(
        (1..=4).contains(&scopes.len()),
        InvalidRequest,
        "scopes takes one or more of read, write, admin and operator"
    );
    ensure!(scopes.iter().all(|&scope| maker.allows(scope)), Forbidden, "a key cannot give a scope that it lacks");
    ensure!(!OWN_KEYS.contains(&name.as_str()), NameTaken, "the name {name} is kept for the server's own keys");
    ensure!(expires_at.is_none_or(|time| time > Utc::now()), InvalidRequest, "expires_at is in the past");
    let about =
        project.keep_key(&key, &name, scopes, expires_at.iter().chain(&maker.expires_at).min().copied()).await?;
    let headers = [(header::LOCATION, format!("/v1/keys/{}", about.id)), (header::CACHE_CONTROL, "no-store".into())];
    Ok((StatusCode::CREATED, headers, Json(NewKey { about, key })).into_response())
}

/// Make a key.
#[utoipa::path(post, path = "/v1/keys", tag = "access", request_body = KeyRequest, responses((status = 201, description = "The key", body = NewKey)))]
async fn create_key(
    Extension(project): Extension<Project>,
    Extension(maker): Extension<KeyRow>,
    Body(request): Body<KeyRequest>,
) -> Result<Response> {
    issue(&project, &maker, request).await
}

/// List keys, with those that were revoked or have expired.
#[utoipa::path(get, path = "/v1/keys", tag = "access", params(Paging), responses((status = 200, description = "A page", body = List<KeyRow>)))]
async fn list_keys(Extension(project): Extension<Project>, Query(paging): Query<Paging>) -> Result<Json<List<KeyRow>>> {
    paging.list(|key: &KeyRow| key.id, |page| project.keys(page)).await.map(Json)
}

/// Read a key's name, scopes and dates.
#[utoipa::path(get, path = "/v1/keys/{id}", tag = "access", params(("id" = Uuid, Path)), responses((status = 200, description = "The key", body = KeyRow)))]
async fn get_key(Extension(project): Extension<Project>, Path(id): Path<Uuid>) -> Result<Json<KeyRow>> {
    project.key(id).await.map(Json)
}

/// Revoke a key. It stops working at once, in every process.
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "access", params(("id" = Uuid, Path)), responses((status = 204, description = "Revoked")))]
async fn revoke_key(
    Extension(project): Extension<Project>,
    Extension(caller): Extension<KeyRow>,
    Path(id): Path<Uuid>,
) -> Result<StatusCode> {
    let key = project.key(id).await?;
    ensure!(
        key.scopes.iter().all(|&scope| caller.allows(scope)),
        Forbidden,
        "a key cannot revoke one with a scope that it lacks"
    );
    ensure!(
        key.name != OWN_KEYS[0],
        InUse,
        "the admin key is replaced by starting the server with another FOREBEAR_API_KEY"
    );
    project.revoke_key(id).await.map(|()| StatusCode::NO_CONTENT)
}
