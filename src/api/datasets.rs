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
use tokio::runtime::Handle;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Path, Query, parse_options},
    files::Fields,
    page::{List, Paging},
    receive::{self, Received},
    uploads::{Archive, UploadForm},
};
use crate::{
    datasets::{BUILTIN, ConceptSet, Corpus, Dataset, DatasetKind, MAX_SAE_BYTES, ProbeSet, Sae, Treebank},
    domain::{Code, Digest, Error, Name, Result, ensure, fail},
    library::upload::Intake,
    store::{DatasetRow, NewDataset, Project},
};

macro_rules! dataset_routes {
    (@$set:ty: $($rest:tt)+) => {
        dataset_routes!(<$set>::KIND, store::<$set>, builtin::<$set>, $($rest)+)
    };
    ($kind:expr, $store:expr, $builtin:expr, $tag:literal, $all:literal, $one:literal, [$create:ident, $list:ident, $get:ident, $delete:ident]) => {{
        /// Store a set. The body is its file, an archive, or a form with a `file` part for each of its files.
        #[utoipa::path(
            post, path = $all, tag = $tag, params(Naming), responses((status = 201, description = "Stored", body = StoredSet)),
            request_body(content((Archive = "application/octet-stream"), (UploadForm = "multipart/form-data")))
        )]
        async fn $create(State(app): State<App>, Extension(project): Extension<Project>, request: Request) -> Result<Response> {
            let _slot = app.limits.upload_slot(project.id)?;
            let row = $store(app, project, request).await?;
            Ok((StatusCode::CREATED, [(header::LOCATION, format!("{}/{}", $all, row.id))], Json(StoredSet::from(row))).into_response())
        }

        /// List stored sets.
        #[utoipa::path(get, path = $all, tag = $tag, params(Paging), responses((status = 200, description = "A page", body = List<StoredSet>)))]
        async fn $list(Extension(project): Extension<Project>, Query(paging): Query<Paging>) -> Result<Json<List<StoredSet>>> {
            list($kind, project, paging).await.map(Json)
        }

        /// Read a set as it was understood, by id or name. `builtin` is the one that ships, if any does.
        #[utoipa::path(get, path = $one, tag = $tag, params(("set" = String, Path)), responses((status = 200, description = "The set", body = StoredSet)))]
        async fn $get(Extension(project): Extension<Project>, Path(key): Path<Name>) -> Result<Json<StoredSet>> {
            if key.to_string() == BUILTIN { $builtin() } else { read($kind, project, key).await }.map(Json)
        }

        /// Delete a set.
        #[utoipa::path(delete, path = $one, tag = $tag, params(("set" = String, Path)), responses((status = 204, description = "Deleted")))]
        async fn $delete(Extension(project): Extension<Project>, Path(key): Path<Name>) -> Result<StatusCode> {
            project.delete_dataset(find($kind, &project, &key).await?.id).await.map(|()| StatusCode::NO_CONTENT)
        }

        OpenApiRouter::new().routes(routes!($create, $list)).routes(routes!($get, $delete))
    }};
}

pub fn routes() -> OpenApiRouter<App> {
    let kinds = [
        dataset_routes!(@ProbeSet: "probe sets", "/v1/probe-sets", "/v1/probe-sets/{set}",
            [create_probe_set, list_probe_sets, get_probe_set, delete_probe_set]),
        dataset_routes!(@ConceptSet: "concept sets", "/v1/concept-sets", "/v1/concept-sets/{set}",
            [create_concept_set, list_concept_sets, get_concept_set, delete_concept_set]),
        dataset_routes!(@Corpus: "corpora", "/v1/corpora", "/v1/corpora/{set}",
            [create_corpus, list_corpora, get_corpus, delete_corpus]),
        dataset_routes!(@Treebank: "treebanks", "/v1/treebanks", "/v1/treebanks/{set}",
            [create_treebank, list_treebanks, get_treebank, delete_treebank]),
        dataset_routes!(
            DatasetKind::Sae,
            store_sae,
            no_builtin_sae,
            "autoencoders",
            "/v1/saes",
            "/v1/saes/{set}",
            [create_sae, list_saes, get_sae, delete_sae]
        ),
    ];
    kinds.into_iter().fold(OpenApiRouter::new(), OpenApiRouter::merge)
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
    /// Only when one set is read, and not for an autoencoder.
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

fn chosen_name(query: &str, fields: Fields) -> Result<Option<Name>> {
    let Naming { name } = parse_options(query, fields)?;
    ensure!(
        name.as_ref().is_none_or(|name| name.to_string() != BUILTIN),
        NameTaken,
        "the name {BUILTIN} is kept for the set that ships with Forebear"
    );
    Ok(name)
}

async fn store<D: Dataset>(app: App, project: Project, request: Request) -> Result<DatasetRow> {
    let query = request.uri().query().unwrap_or("").to_owned();
    let (files, fields) = receive::small_files(&app, request).await?;
    let name = chosen_name(&query, fields)?;
    let parse =
        move || D::parse(&files).and_then(|set| Ok((set.digest()?, set.summary(), serde_json::to_string(&set)?)));
    let (digest, summary, content) = tokio::task::spawn_blocking(parse).await.map_err(Error::internal)??;
    project
        .keep_dataset(NewDataset {
            id: Uuid::now_v7(),
            kind: D::KIND.to_string(),
            name: name.as_ref(),
            digest,
            summary,
            content,
            files: None,
        })
        .await
}

/// An autoencoder is as large as a model, so it streams to the blob store as one does.
async fn store_sae(app: App, project: Project, request: Request) -> Result<DatasetRow> {
    let query = request.uri().query().unwrap_or("").to_owned();
    let Received::Files(files) = receive::json_or_files(&app, request).await? else {
        fail!(
            BadUpload,
            "send the autoencoder's files as a form, an archive or an .npz; one on the Hub is named in the report as hf:OWNER/NAME/FOLDER"
        )
    };
    let take_in = move || {
        let mut intake = Intake::new(
            project,
            Uuid::now_v7(),
            Sae::worth_keeping,
            MAX_SAE_BYTES.min(app.limits.settings.upload_bytes),
            Handle::current(),
        );
        let fields = files.read_into(&mut intake, &app.scratch)?;
        intake.finish_sae(chosen_name(&query, fields)?.as_ref())
    };
    tokio::task::spawn_blocking(take_in).await.map_err(Error::internal)?
}

async fn list(kind: DatasetKind, project: Project, paging: Paging) -> Result<List<StoredSet>> {
    let kind = kind.to_string();
    paging.list(|row: &DatasetRow| row.id, |page| project.datasets(&kind, page)).await?.try_map(|row| Ok(row.into()))
}

async fn find(kind: DatasetKind, project: &Project, key: &Name) -> Result<DatasetRow> {
    let row = project.dataset(&kind.to_string(), &key.to_string()).await?;
    row.ok_or_else(|| Code::NotFound.because(format!("no stored {} has the id or name {key}", kind.noun())))
}

async fn read(kind: DatasetKind, project: Project, key: Name) -> Result<StoredSet> {
    let row = find(kind, &project, &key).await?;
    let content = project.dataset_content(row.id).await?.filter(|_| kind != DatasetKind::Sae);
    Ok(StoredSet { content: content.map(RawValue::from_string).transpose()?, ..row.into() })
}

fn builtin<D: Dataset>() -> Result<StoredSet> {
    let set = D::builtin()?;
    let content = Some(serde_json::value::to_raw_value(&set)?);
    Ok(StoredSet {
        id: None,
        name: Some(BUILTIN.into()),
        digest: set.digest()?,
        summary: set.summary(),
        content,
        created_at: None,
    })
}

fn no_builtin_sae() -> Result<StoredSet> {
    fail!(NotFound, "no autoencoder ships with Forebear")
}
