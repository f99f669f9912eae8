//! The audit log.

use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::Query,
    page::{List, Paging},
};
use crate::{
    domain::Result,
    store::{AuditEntry, Project},
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_audit_log))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct AuditQuery {
    /// Only what this key did.
    key_id: Option<Uuid>,
    cursor: Option<Uuid>,
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

/// List the project's changes, exports of fingerprints, and requests refused for lack of scope.
#[utoipa::path(get, path = "/v1/audit-log", tag = "access", params(AuditQuery), responses((status = 200, description = "A page", body = List<AuditEntry>)))]
async fn list_audit_log(
    Extension(project): Extension<Project>,
    Query(query): Query<AuditQuery>,
) -> Result<Json<List<AuditEntry>>> {
    let paging = Paging { cursor: query.cursor, limit: query.limit };
    paging.list(|entry: &AuditEntry| entry.id, |page| project.audit_log(query.key_id, page)).await.map(Json)
}
