//! The dashboard's files. They hold no data, so they need no key: the pages call the API with one.

use axum::{
    Router,
    extract::Path,
    http::header,
    response::{IntoResponse, Response},
    routing::get,
};

use super::App;
use crate::domain::{Code, Result};

/// A report is shown in a frame that inherits this, and has its style inline.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; \
                      connect-src 'self'; frame-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'";

#[derive(rust_embed::Embed)]
#[folder = "assets/dashboard"]
struct Files;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/", get(async || file("index.html")))
        .route("/dashboard/{name}", get(async |Path(name): Path<String>| file(&name)))
}

fn file(name: &str) -> Result<Response> {
    let file = Files::get(name).ok_or_else(|| Code::NotFound.because("the dashboard has no such file"))?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers =
        [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-cache")];
    Ok((headers, file.data).into_response())
}
