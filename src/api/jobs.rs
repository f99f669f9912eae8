//! Jobs: reading, waiting, listing, cancelling and deleting.

use axum::{
    Extension, Json,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{
    IntoParams, ToSchema,
    openapi::{ObjectBuilder, OpenApi, RefOr, Schema, schema::AnyOfBuilder},
};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App, Problem,
    extract::{Path, Prefer, Query},
    page::{List, Paging},
    uploads::Archive,
};
use crate::{
    analysis::{
        attribution::Attribution,
        comparison::Comparison,
        invariant::{discovery::Discovery, projection::Projection, sweep::Sweep},
        spectral::SpectralReport,
    },
    domain::{Error, JobKind, JobStatus, Label, Name, Result, fail},
    jobs::Reported,
    library::RegisteredModel,
    report::CsvTable,
    store::{JobFilter, JobRow, Project},
};

pub(super) const CSV: &str = "text/csv; charset=utf-8";

/// How long a cancel waits to show the job as stopped.
const CANCEL_WAIT: std::time::Duration = std::time::Duration::from_secs(2);

pub fn routes() -> OpenApiRouter<App> {
    let router = OpenApiRouter::new().routes(routes!(list_jobs)).routes(routes!(get_job, delete_job));
    router.routes(routes!(get_result)).routes(routes!(get_artifact)).routes(routes!(cancel_job))
}

/// By the job's kind.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, clippy::large_enum_variant, reason = "it only describes results, which are passed on as stored")]
enum JobResult {
    Model(RegisteredModel),
    Attribution(Reported<Attribution>),
    Discovery(Reported<Discovery>),
    Sweep(Reported<Sweep>),
    Projection(Reported<Projection>),
    Spectral(Reported<SpectralReport>),
    Comparison(Reported<Comparison>),
}

/// A comparison requires none of its analyses in particular, and without this any result would pass for one.
pub fn tell_comparisons_apart(document: &mut OpenApi) {
    if let Some(RefOr::T(Schema::AllOf(comparison))) =
        document.components.get_or_insert_default().schemas.get_mut("Reported_Comparison")
    {
        let each = ["geometry", "spectral", "pos_probing", "transport"].map(|name| ObjectBuilder::new().required(name));
        comparison.items.push(each.into_iter().fold(AnyOfBuilder::new(), AnyOfBuilder::item).into());
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: Uuid,
    pub kind: JobKind,
    pub label: Option<String>,
    pub status: JobStatus,
    /// Whether the status is final.
    pub done: bool,
    pub progress: JobProgress,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    /// How often a worker has started it.
    pub attempts: i32,
    /// The earlier job whose result it shares, since their requests and inputs are the same.
    pub repeats: Option<Uuid>,
    /// As it was admitted.
    #[schema(value_type = Object)]
    pub request: Box<RawValue>,
    /// Null until the job has succeeded, and in lists.
    #[schema(value_type = Option<JobResult>)]
    pub result: Option<Box<RawValue>>,
    /// The names of the files under `/artifacts/`.
    pub artifacts: Vec<String>,
    pub error: Option<Problem>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct JobProgress {
    pub phase: String,
    pub fraction: f64,
}

impl TryFrom<JobRow> for Job {
    type Error = Error;

    fn try_from(row: JobRow) -> Result<Self> {
        Ok(Self {
            id: row.id,
            kind: row.kind,
            label: row.label,
            status: row.status,
            done: row.status.is_done(),
            progress: JobProgress { phase: row.phase, fraction: row.fraction },
            created_at: row.created_at,
            started_at: row.started_at,
            finished_at: row.finished_at,
            attempts: row.attempts,
            repeats: row.repeats,
            request: RawValue::from_string(row.request)?,
            result: row.result.map(RawValue::from_string).transpose()?,
            artifacts: row.artifacts,
            error: row.error.map(|error| error.0.into()),
        })
    }
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ListFormat {
    Json,
    Csv,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct JobQuery {
    kind: Option<JobKind>,
    status: Option<JobStatus>,
    label: Option<Label>,
    cursor: Option<Uuid>,
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
    /// `Accept: text/csv` does the same. The cursor is then in the `Next-Cursor` header.
    format: Option<ListFormat>,
}

/// List jobs, without their results.
#[utoipa::path(
    get, path = "/v1/jobs", tag = "jobs", params(JobQuery),
    responses((status = 200, description = "A page", content((List<Job> = "application/json"), (String = "text/csv"))))
)]
async fn list_jobs(
    Extension(project): Extension<Project>,
    headers: HeaderMap,
    Query(query): Query<JobQuery>,
) -> Result<Response> {
    let JobQuery { kind, status, label, cursor, limit, format } = query;
    let rows = Paging { cursor, limit }
        .list(|row: &JobRow| row.id, |page| project.jobs(JobFilter { kind, status, label }, page))
        .await?;
    let accepts_csv = headers.get(header::ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/csv"));
    if !format.map_or(accepts_csv, |format| format == ListFormat::Csv) {
        return Ok(Json(rows.try_map(Job::try_from)?).into_response());
    }
    let mut table = CsvTable::new(&[
        "id",
        "kind",
        "label",
        "status",
        "created_at",
        "started_at",
        "finished_at",
        "attempts",
        "error",
    ])?;
    for job in rows.items {
        let [created, started, finished] = [Some(job.created_at), job.started_at, job.finished_at]
            .map(|time| time.map(|time| time.to_rfc3339()).unwrap_or_default());
        let (label, error) =
            (job.label.unwrap_or_default(), job.error.map(|error| error.code.to_string()).unwrap_or_default());
        table.row(&[
            job.id.to_string(),
            job.kind.to_string(),
            label,
            job.status.to_string(),
            created,
            started,
            finished,
            job.attempts.to_string(),
            error,
        ])?;
    }
    Ok((
        rows.next_cursor.map(|cursor| [("next-cursor", cursor.to_string())]),
        [(header::CONTENT_TYPE, CSV)],
        table.finish()?,
    )
        .into_response())
}

/// Read a job.
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = Uuid, Path), Prefer), responses((status = 200, description = "The job", body = Job)))]
async fn get_job(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<Json<Job>> {
    Ok(Json(app.notices.wait(&project, id, Prefer::read(&headers).wait).await?.try_into()?))
}

/// Read a job's result alone. A failed job answers with its error.
#[utoipa::path(get, path = "/v1/jobs/{id}/result", tag = "jobs", params(("id" = Uuid, Path), Prefer), responses((status = 200, description = "The result", body = JobResult)))]
async fn get_result(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<Response> {
    Ok(([(header::CONTENT_TYPE, "application/json")], succeeded(&app, &project, id, &headers).await?.1).into_response())
}

/// A job and its result, after any wait that the caller prefers; or why it has none.
pub(super) async fn succeeded(app: &App, project: &Project, id: Uuid, headers: &HeaderMap) -> Result<(JobRow, String)> {
    let mut job = app.notices.wait(project, id, Prefer::read(headers).wait).await?;
    match (job.result.take(), job.error.take()) {
        (Some(result), _) => Ok((job, result)),
        (None, Some(error)) => Err(error.0),
        (None, None) if job.status == JobStatus::Cancelled => {
            fail!(Cancelled, "job {id} was cancelled, so it has no result")
        }
        (None, None) => fail!(NoResult, "job {id} is {}; ask again later, or send `Prefer: wait=SECONDS`", job.status),
    }
}

/// Download one of a job's files.
#[utoipa::path(
    get, path = "/v1/jobs/{id}/artifacts/{name}", tag = "jobs", params(("id" = Uuid, Path), ("name" = String, Path)),
    responses((status = 200, description = "The file", content((Archive = "application/octet-stream"), (String = "text/csv"), (Object = "application/vnd.cyclonedx+json"))))
)]
async fn get_artifact(
    Extension(project): Extension<Project>,
    Path((id, name)): Path<(Uuid, Name)>,
) -> Result<Response> {
    let name = name.to_string();
    // Jobs choose their artifacts' names, so one that is found is safe in a header.
    let bytes = project.artifact(id, &name).await?;
    let kind = match name.split_once('.') {
        Some((_, "csv")) => CSV,
        Some((_, "cdx.json")) => "application/vnd.cyclonedx+json",
        _ => "application/octet-stream",
    };
    Ok((
        [
            (header::CONTENT_TYPE, kind.to_owned()),
            (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\"")),
        ],
        bytes,
    )
        .into_response())
}

/// Cancel a job. One that is already done stays as it is.
#[utoipa::path(post, path = "/v1/jobs/{id}/cancel", tag = "jobs", params(("id" = Uuid, Path)), responses((status = 200, description = "The job", body = Job)))]
async fn cancel_job(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
) -> Result<Json<Job>> {
    project.cancel_job(id).await?;
    Ok(Json(app.notices.wait(&project, id, CANCEL_WAIT).await?.try_into()?))
}

/// Delete a finished job, with its result and files.
#[utoipa::path(delete, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = Uuid, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_job(Extension(project): Extension<Project>, Path(id): Path<Uuid>) -> Result<StatusCode> {
    project.delete_job(id).await.map(|()| StatusCode::NO_CONTENT)
}
