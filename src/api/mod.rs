//! The HTTP interface: one file a resource.

mod analyses;
mod attestations;
mod audit_log;
mod auth;
mod dashboard;
mod datasets;
mod events;
mod extract;
mod family_tree;
mod files;
mod fingerprints;
mod health;
mod jobs;
mod keys;
mod limits;
mod metrics;
mod models;
mod page;
mod problem;
mod projects;
mod receive;
mod reports;
mod submit;
mod system;
mod tus;
mod uploads;
mod webhooks;

use std::{path::PathBuf, sync::Arc};

use axum::{
    Router,
    extract::{DefaultBodyLimit, Request},
    http::{Method, header},
    middleware,
    response::{IntoResponse, Response},
};
use tower_http::{
    catch_panic::CatchPanicLayer,
    cors::{AllowHeaders, Any, CorsLayer},
    trace::{DefaultOnResponse, TraceLayer},
};
use utoipa::{
    OpenApi,
    openapi::{
        path::Operation,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_swagger_ui::{Config, SwaggerUi};

pub use self::{
    jobs::Job,
    limits::{LimitSettings, Limits},
    metrics::{open_router, record as record_metrics},
    problem::Problem,
    uploads::Upload,
};
use crate::{
    domain::{Code, Error, Result},
    jobs::webhooks::Allowed,
    library::Library,
    store::{Notices, Store},
};

/// What every handler shares.
#[derive(Clone)]
pub struct App {
    pub store: Store,
    pub library: Arc<Library>,
    pub notices: Notices,
    pub limits: Arc<Limits>,
    pub webhooks: Arc<Allowed>,
    /// In a command's own server, the worker that its jobs are kept for.
    pub own_worker: Option<uuid::Uuid>,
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
        reports::routes(),
        family_tree::routes(),
        tus::routes(),
        events::routes(),
        webhooks::routes(),
        keys::routes(),
        projects::routes(),
        audit_log::routes(),
        system::routes(),
        metrics::routes(),
    ];
    let (router, mut document) = resources
        .into_iter()
        .fold(OpenApiRouter::with_openapi(Document::openapi()), OpenApiRouter::merge)
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", bearer);
    problem::describe_errors(&mut document);
    jobs::tell_comparisons_apart(&mut document);
    auth::describe_scopes(&mut document);
    (router, document)
}

fn operations(document: &mut utoipa::openapi::OpenApi) -> impl Iterator<Item = (Method, &str, &mut Operation)> {
    document.paths.paths.iter_mut().flat_map(|(path, item)| {
        let methods =
            [Method::GET, Method::HEAD, Method::OPTIONS, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        let all = [
            &mut item.get,
            &mut item.head,
            &mut item.options,
            &mut item.post,
            &mut item.put,
            &mut item.patch,
            &mut item.delete,
        ];
        methods
            .into_iter()
            .zip(all)
            .filter_map(|(method, operation)| Some((method, path.as_str(), operation.as_mut()?)))
    })
}

/// With no origins there is none, and browsers keep other sites' scripts out.
pub fn cors(origins: &[String]) -> Result<Option<CorsLayer>> {
    let parse = |text: &String| {
        let origin = url::Url::parse(text).ok().map(|url| url.origin()).filter(url::Origin::is_tuple);
        origin.and_then(|origin| origin.ascii_serialization().parse().ok()).ok_or_else(|| {
            Code::InvalidSettings
                .because(format!("{text:?} in cors_origins is not an origin such as https://example.org"))
        })
    };
    let origins: Vec<axum::http::HeaderValue> = origins.iter().map(parse).collect::<Result<_>>()?;
    let layer = CorsLayer::new().allow_methods(Any).allow_headers(AllowHeaders::mirror_request()).expose_headers(Any);
    Ok((!origins.is_empty()).then(|| layer.allow_origin(origins)))
}

/// The OpenAPI document, generated from the routes.
pub fn document() -> utoipa::openapi::OpenApi {
    routes().1
}

pub fn router(app: App, cors: Option<CorsLayer>) -> Router {
    let (router, document) = routes();
    let docs = SwaggerUi::new("/docs")
        .url("/openapi.json", document)
        .config(Config::from("/openapi.json").validator_url("none"));
    // Only the path is logged: a query can hold users' text.
    let span =
        |request: &Request| tracing::info_span!("request", method = %request.method(), path = request.uri().path());
    let router = router
        .merge(docs)
        .merge(dashboard::routes())
        .fallback(async || Code::NotFound.because("there is no such route; /docs lists them all"))
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("this route does not take that method; /docs lists what it takes")
        })
        .layer(middleware::from_fn_with_state(app.clone(), auth::guard))
        .layer(middleware::from_fn(metrics::time_request))
        .layer(middleware::map_response(async |response: Response| {
            ([(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
        }))
        // Each handler sets its own limit, since a checkpoint is a million times a request's size.
        .layer(DefaultBodyLimit::disable())
        .layer(CatchPanicLayer::custom(|_| Error::internal("the request failed unexpectedly").into_response()))
        .layer(
            TraceLayer::new_for_http()
                .make_span_with(span)
                .on_response(DefaultOnResponse::new().level(tracing::Level::DEBUG)),
        )
        .with_state(app);
    cors.into_iter().fold(router, Router::layer)
}
