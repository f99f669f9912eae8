//! Reads the parts of a request, failing as problem JSON.

use std::time::Duration;

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    http::{HeaderMap, request::Parts},
};
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::{App, receive};
use crate::{
    domain::{Code, Error, Result, ensure},
    jobs::parse_request,
};

const MAX_WAIT_SECONDS: u64 = 3600;

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let found = axum::extract::Path::from_request_parts(parts, state).await;
        found.map(|path| Self(path.0)).map_err(|rejection| {
            Code::NotFound.because(format!("nothing has such an address: {}", rejection.body_text()))
        })
    }
}

/// A JSON body, whatever type it is sent as.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<App> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        ensure!(request.uri().query().is_none(), InvalidRequest, "options go in the body and not in the query string");
        parse_request(&receive::json(app, request).await?).map(Self)
    }
}

pub struct Query<T>(pub T);

/// Reads the options of a query string and of a form's fields. A repeated key makes a list.
pub fn parse_options<T: DeserializeOwned>(query: &str, fields: Vec<(String, String)>) -> Result<T> {
    let options = url::form_urlencoded::Serializer::for_suffix(query.to_owned(), 0).extend_pairs(fields).finish();
    serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(options.as_bytes()))
        .map_err(|error| Code::InvalidRequest.because(format!("an option is not valid: {error}")))
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parse_options(parts.uri.query().unwrap_or(""), Vec::new()).map(Self)
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Prefer {
    /// `wait=SECONDS` holds the answer until the job is done, for up to an hour.
    #[param(rename = "Prefer", value_type = Option<String>, nullable = false)]
    pub wait: Duration,
}

impl Prefer {
    pub fn read(headers: &HeaderMap) -> Self {
        let preferences = headers
            .get_all("prefer")
            .into_iter()
            .filter_map(|value| value.to_str().ok())
            .flat_map(|value| value.split([',', ';']));
        let mut waits = preferences
            .filter_map(|preference| preference.split_once('='))
            .filter(|(name, _)| name.trim().eq_ignore_ascii_case("wait"));
        let seconds: f64 =
            waits.next().and_then(|(_, seconds)| seconds.trim().trim_matches('"').parse().ok()).unwrap_or(0.0);
        Self { wait: Duration::try_from_secs_f64(seconds.clamp(0.0, MAX_WAIT_SECONDS as f64)).unwrap_or_default() }
    }
}

/// What a job makes of an earlier one like it.
#[derive(Clone, IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Repetition {
    /// Repeating a request under the same key gives the first job, and makes no second one.
    #[param(rename = "Idempotency-Key", nullable = false)]
    pub key: Option<String>,
    /// `no-cache` computes the result anew, even if an earlier job had the same request and inputs.
    #[param(rename = "Cache-Control", value_type = Option<String>, nullable = false)]
    pub fresh: bool,
}

impl Repetition {
    pub fn read(headers: &HeaderMap) -> Result<Self> {
        let key = headers.get("idempotency-key").map(|value| value.to_str().unwrap_or("").to_owned());
        ensure!(
            key.as_ref().is_none_or(|key| (1..=255).contains(&key.len())),
            InvalidRequest,
            "an Idempotency-Key has 1 to 255 ASCII characters"
        );
        let mut directives = headers.get_all("cache-control").into_iter().flat_map(|value| value.to_str());
        Ok(Self { key, fresh: directives.any(|value| value.to_ascii_lowercase().contains("no-cache")) })
    }
}
