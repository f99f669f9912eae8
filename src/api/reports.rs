//! A job's result as a page, and that page's plots.

use axum::{
    Extension,
    extract::State,
    http::{HeaderMap, header},
    response::{Html, IntoResponse},
};
use itertools::Itertools;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Path, Prefer},
    jobs::{CSV, succeeded},
};
use crate::{
    domain::{Code, Error, Name, Result},
    report::{Document, POLICY, Subject},
    store::Project,
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_report)).routes(routes!(get_plot))
}

async fn render<T: Send + 'static>(
    (app, project, id, headers): (&App, &Project, Uuid, &HeaderMap),
    form: impl FnOnce(Document) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (job, result) = succeeded(app, project, id, headers).await?;
    let subject = Subject {
        id,
        kind: job.kind,
        label: job.label,
        finished_at: job.finished_at,
        request: job.request,
        result,
        shown: Default::default(),
    };
    tokio::task::spawn_blocking(move || form(Document::of(&subject)?)).await.map_err(Error::internal)?
}

/// Read a job's result as one HTML file, which opens offline.
#[utoipa::path(
    get, path = "/v1/jobs/{id}/report", tag = "jobs", params(("id" = Uuid, Path), Prefer),
    responses((status = 200, description = "The page", content((String = "text/html"))))
)]
async fn get_report(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let page = render((&app, &project, id, &headers), |document| document.html()).await?;
    Ok(([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(page)))
}

/// Download one of a report's plots as `NAME.svg`, or its data as `NAME.csv`. A wrong name is answered with the right ones.
#[utoipa::path(
    get, path = "/v1/jobs/{id}/plots/{file}", tag = "jobs", params(("id" = Uuid, Path), ("file" = String, Path), Prefer),
    responses((status = 200, description = "The file", content((String = "image/svg+xml"), (String = "text/csv"))))
)]
async fn get_plot(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path((id, file)): Path<(Uuid, Name)>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let pick = move |document: Document| {
        let file = file.to_string();
        let (name, ending) = file.rsplit_once('.').unwrap_or_default();
        match (document.plots().find(|plot| plot.name == name), ending) {
            (Some(plot), "svg") => Ok(("image/svg+xml", plot.svg()?.into_bytes())),
            (Some(plot), "csv") => Ok((CSV, plot.csv()?)),
            _ => Err(Code::NotFound.because(format!(
                "this job's plots, each as .svg or .csv, are: {}",
                document.plots().map(|plot| &plot.name).join(", ")
            ))),
        }
    };
    let (kind, bytes) = render((&app, &project, id, &headers), pick).await?;
    Ok(([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], bytes))
}
