//! What guards `/v1`: the key, its scope, the rate limits and the audit log.

use axum::{
    extract::{Request, State},
    http::{Method, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use utoipa::openapi::{OpenApi, security::SecurityRequirement};

use super::{App, operations};
use crate::domain::{Code, Result, Scope};

/// What a request needs. `None` for the routes that are open.
pub fn scope_for(method: &Method, path: &str) -> Option<Scope> {
    let resource = path.strip_prefix("/v1").filter(|rest| rest.is_empty() || rest.starts_with('/'))?.split('/').nth(1);
    Some(match resource {
        Some("projects" | "metrics") => Scope::Operator,
        Some("keys" | "webhooks" | "audit-log") => Scope::Admin,
        _ if method.is_safe() => Scope::Read,
        // A pin takes memory that all projects share.
        Some("system") if path.starts_with("/v1/system/pins") => Scope::Operator,
        Some("system") => Scope::Admin,
        _ => Scope::Write,
    })
}

/// Gives each operation its scope.
pub fn describe_scopes(document: &mut OpenApi) {
    for (method, path, operation) in operations(document) {
        if let Some(scope) = scope_for(&method, path) {
            operation.security = Some(vec![SecurityRequirement::new("key", [scope.to_string()])]);
        }
    }
}

/// Gives the handlers under `/v1` the key and its project. They cannot run without.
pub async fn guard(State(app): State<App>, mut request: Request, next: Next) -> Result<Response> {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let Some(needed) = scope_for(&method, &path) else { return Ok(next.run(request).await) };
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let sent =
        header.and_then(|value| value.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, sent) = sent.ok_or_else(|| {
        Code::Unauthorized.because("send `Authorization: Bearer KEY`; `forebear key` prints the admin key")
    })?;
    let (key, project) = app.store.authenticate(sent.trim()).await?.ok_or_else(|| {
        Code::Unauthorized
            .because("that key is not valid, or was revoked or has expired; `forebear key` prints the admin key")
    })?;

    // Changes, refusals and exports of a model are recorded, before anything is done.
    let recorded = !method.is_safe() || !key.allows(needed) || path.ends_with("/fingerprint");
    app.limits.check_rate(project.id, recorded)?;
    let act = if recorded { Some(project.begin_act(Some(&key), method.as_str(), &path).await?) } else { None };
    let response = if key.allows(needed) {
        request.extensions_mut().insert(project);
        request.extensions_mut().insert(key);
        request.extensions_mut().insert(act.clone());
        next.run(request).await
    } else {
        Code::Forbidden.because(format!("this needs a key with the scope {needed}")).into_response()
    };
    if let Some(act) = act {
        let (status, location) = (response.status().as_u16(), response.headers().get(header::LOCATION).cloned());
        act.end(status, location.as_ref().and_then(|location| location.to_str().ok())).await;
    }
    Ok(response)
}
