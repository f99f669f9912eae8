//! The bearer key that guards `/v1`.

use axum::{
    extract::{Request, State},
    http::header,
    middleware::Next,
    response::Response,
};

use super::App;
use crate::domain::{Code, Result};

/// Gives the handlers under `/v1` the key's project. They cannot run without one.
pub async fn guard(State(app): State<App>, mut request: Request, next: Next) -> Result<Response> {
    if request.uri().path().split('/').nth(1) == Some("v1") {
        let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let key =
            header.and_then(|value| value.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, key) = key.ok_or_else(|| {
            Code::Unauthorized.because("send `Authorization: Bearer KEY`; `forebear key` prints the admin key")
        })?;
        let project = app.store.authenticate(key.trim()).await?;
        request.extensions_mut().insert(
            project.ok_or_else(|| {
                Code::Unauthorized.because("that key is not valid; `forebear key` prints the admin key")
            })?,
        );
    }
    Ok(next.run(request).await)
}
