//! Metrics for Prometheus. They count all projects together, and name none.

use std::{sync::LazyLock, time::Instant};

use axum::{
    Router,
    extract::{MatchedPath, Request, State},
    http::header,
    middleware::Next,
    response::{IntoResponse, Response},
    routing::get,
};
use metrics::{gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{App, health};

const SECONDS: [f64; 13] = [0.001, 0.005, 0.02, 0.05, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 1800.0, 7200.0];

/// One for the process.
static RECORDER: LazyLock<Option<PrometheusHandle>> =
    LazyLock::new(|| PrometheusBuilder::new().set_buckets(&SECONDS).and_then(PrometheusBuilder::install_recorder).ok());

/// Starts recording at once. The future never ends: it folds samples into buckets, which only a scrape would otherwise do.
pub fn record() -> impl Future<Output = ()> {
    let recorder = RECORDER.as_ref();
    async move {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            recorder.inspect(|recorder| recorder.run_upkeep());
        }
    }
}

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_metrics))
}

/// For `metrics_listen`, which needs no key and is all that a worker serves.
pub fn open_router(app: App) -> Router {
    health::routes().split_for_parts().0.route("/metrics", get(get_metrics)).with_state(app)
}

/// Labelled by the route's pattern, so that no id or name reaches a label.
pub async fn time_request(request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map(|path| format!("{} {}", request.method(), path.as_str()));
    let (started, response) = (Instant::now(), next.run(request).await);
    let route = route.filter(|_| !matches!(response.status().as_u16(), 401 | 403 | 405 | 429)).unwrap_or_default();
    histogram!("forebear_http_request_seconds", "route" => route, "status" => response.status().as_u16().to_string())
        .record(started.elapsed());
    response
}

/// This process's metrics, and the queue's, in Prometheus's text format.
#[utoipa::path(get, path = "/v1/metrics", tag = "system", responses((status = 200, description = "The metrics", content((String = "text/plain")))))]
async fn get_metrics(State(app): State<App>) -> impl IntoResponse {
    let load = app.store.load(None).await;
    gauge!("forebear_database_up").set(u8::from(load.is_ok()));
    for lane in load.into_iter().flatten() {
        gauge!("forebear_jobs", "lane" => lane.lane.clone(), "status" => "queued").set(lane.queued as f64);
        gauge!("forebear_jobs", "lane" => lane.lane, "status" => "running").set(lane.running as f64);
    }
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4")],
        RECORDER.as_ref().map(PrometheusHandle::render).unwrap_or_default(),
    )
}
