//! A job's progress as server-sent events.

use std::time::Duration;

use axum::{
    Extension,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use futures::{StreamExt, stream};
use serde_json::json;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{App, extract::Path};
use crate::{
    domain::{Code, Result},
    store::{EventRow, Project},
};

/// About as often as a worker reports.
const POLL: Duration = Duration::from_millis(250);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_events))
}

fn event(
    job: Uuid,
    EventRow { number, status, phase, fraction, attempts, at }: EventRow,
) -> Result<Event, axum::Error> {
    let progress = json!({"phase": phase, "fraction": fraction});
    let data = json!({"id": job, "status": status, "done": status.is_done(), "progress": progress, "attempts": attempts, "at": at});
    Event::default().id(number.to_string()).event(if status.is_done() { "done" } else { "progress" }).json_data(data)
}

/// Follow a job.
///
/// Events are `progress` and last `done`, each with the job's `id`, `status`, `done`, `progress` and `attempts`.
/// The stream starts at the job's first event, or after `Last-Event-ID`, and ends with `done`.
#[utoipa::path(
    get, path = "/v1/jobs/{id}/events", tag = "jobs",
    params(("id" = Uuid, Path), ("Last-Event-ID" = Option<i32>, Header, nullable = false)),
    responses((status = 200, description = "The stream", content(("text/event-stream"))), (status = 204, description = "Nothing more will come"))
)]
async fn get_events(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<Response> {
    let seen = headers.get("last-event-id").map_or(Some(0), |value| value.to_str().ok()?.parse::<i32>().ok());
    let seen = seen.ok_or_else(|| Code::InvalidRequest.because("Last-Event-ID is not the id of an event"))?;
    let latest = project
        .events(id, i32::MAX)
        .await?
        .pop()
        .ok_or_else(|| Code::NotFound.because(format!("there is no job {id}")))?;
    if latest.status.is_done() && latest.number <= seen {
        // This is what stops a browser from connecting again.
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let slot = app.limits.stream_slot(project.id)?;
    let batches = stream::unfold((project, Some(seen), Duration::ZERO), move |(project, seen, pause)| async move {
        let seen = seen?;
        tokio::time::sleep(pause).await;
        // The stream outlasts a restart of the database.
        let Ok(mut rows) = project.events(id, seen).await else {
            return Some((Vec::new(), (project, Some(seen), POLL)));
        };
        let next = rows.last().map(|latest| (!latest.status.is_done()).then_some(latest.number.max(seen)))?;
        rows.retain(|row| row.number > seen || row.status.is_done());
        Some((rows, (project, next, POLL)))
    });
    let events = batches
        .flat_map(stream::iter)
        .map(move |row| {
            let _held = &slot;
            event(id, row)
        })
        .take_until(app.stopping.cancelled_owned());
    // The header tells nginx not to hold the events back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response())
}
