//! The HTTP interface: one file a resource.

mod analyses;
mod attestations;
mod auth;
mod datasets;
mod extract;
mod fingerprints;
mod health;
mod jobs;
mod models;
mod page;
mod problem;
mod receive;
mod submit;
mod system;
mod uploads;

use std::{path::PathBuf, sync::Arc};

use axum::{
    Router,
    extract::{DefaultBodyLimit, Request},
    middleware,
    response::IntoResponse,
};
use tower_http::{
    catch_panic::CatchPanicLayer,
    trace::{DefaultOnResponse, TraceLayer},
};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_swagger_ui::{Config, SwaggerUi};

pub use self::{jobs::Job, problem::Problem, uploads::Upload};
use crate::{
    domain::{Code, Error},
    library::Library,
    store::{Notices, Store},
};

/// What every handler shares.
#[derive(Clone)]
pub struct App {
    pub store: Store,
    pub library: Arc<Library>,
    pub notices: Notices,
    pub max_upload_bytes: u64,
    /// Where a zip waits while it is unpacked.
    pub scratch: PathBuf,
    /// Ends uploads that are still arriving.
    pub stopping: tokio_util::sync::CancellationToken,
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Forebear", description = "Finds which model a checkpoint descends from, and where a model keeps meaning."),
    security(("key" = [])),
    components(schemas(Problem, jobs::ListFormat))
)]
struct Document;

fn routes() -> (Router<App>, utoipa::openapi::OpenApi) {
    let resources = [
        health::routes(),
        models::routes(),
        uploads::routes(),
        datasets::routes(),
        analyses::routes(),
        jobs::routes(),
        attestations::routes(),
        fingerprints::routes(),
        system::routes(),
    ];
    let (router, mut document) = resources
        .into_iter()
        .fold(OpenApiRouter::with_openapi(Document::openapi()), OpenApiRouter::merge)
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", bearer);
    problem::describe_errors(&mut document);
    (router, document)
}

/// The OpenAPI document, generated from the routes.
pub fn document() -> utoipa::openapi::OpenApi {
    routes().1
}

pub fn router(app: App) -> Router {
    let (router, document) = routes();
    let docs = SwaggerUi::new("/docs")
        .url("/openapi.json", document)
        .config(Config::from("/openapi.json").validator_url("none"));
    // Only the path is logged: a query can hold users' text.
    let span =
        |request: &Request| tracing::info_span!("request", method = %request.method(), path = request.uri().path());
    router
        .merge(docs)
        .fallback(async || Code::NotFound.because("there is no such route; /docs lists them all"))
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("this route does not take that method; /docs lists what it takes")
        })
        .layer(middleware::from_fn_with_state(app.clone(), auth::guard))
        // Each handler sets its own limit, since a checkpoint is a million times a request's size.
        .layer(DefaultBodyLimit::disable())
        .layer(CatchPanicLayer::custom(|_| Error::internal("the request failed unexpectedly").into_response()))
        .layer(
            TraceLayer::new_for_http()
                .make_span_with(span)
                .on_response(DefaultOnResponse::new().level(tracing::Level::DEBUG)),
        )
        .with_state(app)
}
