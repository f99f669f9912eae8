//! Stored sets. Every kind has the same four routes.

use axum::{
    Extension, Json,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Path, Query, parse_options},
    page::{List, Paging},
    receive,
    uploads::{Archive, UploadForm},
};
use crate::{
    datasets::{BUILTIN, Dataset, ProbeSet},
    domain::{Code, Digest, Error, Name, Result, ensure},
    store::{DatasetRow, Project},
};

macro_rules! dataset_routes {
    ($set:ty, $tag:literal, $all:literal, $one:literal, $create:ident, $list:ident, $get:ident, $delete:ident) => {{
        /// Store a set. The body is its file, or a form with a `file` part for each of its files.
        #[utoipa::path(
            post, path = $all, tag = $tag, params(Naming), responses((status = 201, description = "Stored", body = StoredSet)),
            request_body(content((Archive = "application/octet-stream"), (UploadForm = "multipart/form-data")))
        )]
        async fn $create(State(app): State<App>, Extension(project): Extension<Project>, request: Request) -> Result<Response> {
            create::<$set>($all, app, project, request).await
        }

        /// List stored sets.
        #[utoipa::path(get, path = $all, tag = $tag, params(Paging), responses((status = 200, description = "A page", body = List<StoredSet>)))]
        async fn $list(Extension(project): Extension<Project>, Query(paging): Query<Paging>) -> Result<Json<List<StoredSet>>> {
            let kind = <$set>::KIND.to_string();
            Ok(Json(paging.list(|row: &DatasetRow| row.id, |page| project.datasets(&kind, page)).await?.try_map(|row| Ok(row.into()))?))
        }

        /// Read a set as it was understood, by id or name. `builtin` is the one that ships, if any does.
        #[utoipa::path(get, path = $one, tag = $tag, params(("set" = String, Path)), responses((status = 200, description = "The set", body = StoredSet)))]
        async fn $get(Extension(project): Extension<Project>, Path(key): Path<Name>) -> Result<Json<StoredSet>> {
            read::<$set>(project, key).await.map(Json)
        }

        /// Delete a set.
        #[utoipa::path(delete, path = $one, tag = $tag, params(("set" = String, Path)), responses((status = 204, description = "Deleted")))]
        async fn $delete(Extension(project): Extension<Project>, Path(key): Path<Name>) -> Result<StatusCode> {
            project.delete_dataset(find::<$set>(&project, &key).await?.id).await.map(|()| StatusCode::NO_CONTENT)
        }

        OpenApiRouter::new().routes(routes!($create, $list)).routes(routes!($get, $delete))
    }};
}

pub fn routes() -> OpenApiRouter<App> {
    dataset_routes!(
        ProbeSet,
        "probe sets",
        "/v1/probe-sets",
        "/v1/probe-sets/{set}",
        create_probe_set,
        list_probe_sets,
        get_probe_set,
        delete_probe_set
    )
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Naming {
    name: Option<Name>,
}

#[derive(Serialize, ToSchema)]
struct StoredSet {
    /// Null for the built-in set, as is `created_at`.
    id: Option<Uuid>,
    name: Option<String>,
    /// Of the parsed content, so the same for any files that mean the same.
    digest: Digest,
    /// Counts that show what was understood.
    #[schema(value_type = Object)]
    summary: serde_json::Value,
    /// Only when one set is read.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    content: Option<Box<RawValue>>,
    created_at: Option<DateTime<Utc>>,
}

impl From<DatasetRow> for StoredSet {
    fn from(DatasetRow { id, name, digest, summary, created_at }: DatasetRow) -> Self {
        Self { id: Some(id), name, digest, summary: summary.0, content: None, created_at: Some(created_at) }
    }
}

async fn create<D: Dataset>(route: &str, app: App, project: Project, request: Request) -> Result<Response> {
    let query = request.uri().query().unwrap_or("").to_owned();
    let (files, fields) = receive::files(&app, request).await?;
    let Naming { name } =
        parse_options(&url::form_urlencoded::Serializer::for_suffix(query, 0).extend_pairs(fields).finish())?;
    ensure!(
        name.as_ref().is_none_or(|name| name.to_string() != BUILTIN),
        NameTaken,
        "the name {BUILTIN} is kept for the set that ships with Forebear"
    );
    let parse = move || D::parse(&files).and_then(|set| Ok((set.summary(), serde_json::to_string(&set)?)));
    let (summary, content) = tokio::task::spawn_blocking(parse).await.map_err(Error::internal)??;
    let row = project.keep_dataset(&D::KIND.to_string(), name.as_ref(), &summary, content).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("{route}/{}", row.id))], Json(StoredSet::from(row)))
        .into_response())
}

async fn find<D: Dataset>(project: &Project, key: &Name) -> Result<DatasetRow> {
    let row = project.dataset(&D::KIND.to_string(), &key.to_string()).await?;
    row.ok_or_else(|| Code::NotFound.because(format!("no stored {} has the id or name {key}", D::KIND.noun())))
}

async fn read<D: Dataset>(project: Project, key: Name) -> Result<StoredSet> {
    if key.to_string() == BUILTIN {
        let set = D::builtin()?;
        let content = Some(serde_json::value::to_raw_value(&set)?);
        return Ok(StoredSet {
            id: None,
            name: Some(BUILTIN.into()),
            digest: set.digest()?,
            summary: set.summary(),
            content,
            created_at: None,
        });
    }
    let row = find::<D>(&project, &key).await?;
    let content = project.dataset_content(row.id).await?.map(RawValue::from_string).transpose()?;
    Ok(StoredSet { content, ..row.into() })
}
