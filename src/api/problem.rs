//! The error table, and errors as RFC 9457 problem JSON.

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use utoipa::{
    ToSchema,
    openapi::{Content, OpenApi, Ref, ResponseBuilder},
};

use crate::domain::{Code, Error};

const MEDIA_TYPE: &str = "application/problem+json";

fn status_and_title(code: Code) -> (u16, &'static str) {
    match code {
        Code::InvalidRequest => (400, "The request is not valid"),
        Code::BadUpload => (400, "The upload cannot be used"),
        Code::Unauthorized => (401, "A valid key is needed"),
        Code::Forbidden => (403, "The key's scope is too small"),
        Code::AddressNotAllowed => (403, "Webhooks may not go there"),
        Code::PathNotAllowed => (403, "The path is outside the model roots"),
        Code::HubGated => (403, "The Hub model is gated"),
        Code::NotFound => (404, "There is no such thing"),
        Code::ModelNotFound => (404, "There is no such model"),
        Code::HubNotFound => (404, "The Hub does not serve that model"),
        Code::MethodNotAllowed => (405, "The route does not take that method"),
        Code::NameTaken => (409, "The name is taken"),
        Code::InUse => (409, "It is still needed"),
        Code::NoResult => (409, "The job has no result yet"),
        Code::ModelChanged => (409, "The model's files have changed"),
        Code::Cancelled => (409, "The job was cancelled"),
        Code::OffsetMismatch => (409, "The upload is at another offset"),
        Code::PreconditionFailed => (412, "That version of tus is not spoken"),
        Code::TooLarge => (413, "A limit is exceeded"),
        Code::UnsupportedMediaType => (415, "The body is of the wrong type"),
        Code::IdempotencyMismatch => (422, "The idempotency key belongs to another request"),
        Code::EmptyLibrary => (422, "There is nothing to compare against"),
        Code::BadSignature => (422, "The signature does not hold"),
        Code::BadDataset => (422, "The set cannot be used"),
        Code::MissingFile => (422, "A file of the model is missing"),
        Code::BadCheckpoint => (422, "The checkpoint is damaged or contradicts itself"),
        Code::UnsupportedArchitecture => (422, "The architecture is not supported"),
        Code::UnsupportedFormat => (422, "The format is not supported"),
        Code::NumericalFailure => (422, "The arithmetic broke down"),
        Code::RateLimited => (429, "There are too many requests"),
        Code::QueueFull => (429, "The queue is full"),
        Code::Internal => (500, "Forebear failed"),
        Code::InvalidSettings => (500, "The server's settings are not valid"),
        Code::WorkerCrashed => (500, "The job crashed its workers"),
        Code::DeviceUnavailable => (500, "The device cannot be used"),
        Code::OutOfMemory => (500, "The job does not fit the GPU"),
        Code::HubUnavailable => (502, "The Hub cannot be reached"),
        Code::Unavailable => (503, "The service is not available"),
        Code::StorageFull => (507, "The disk is full"),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// `urn:forebear:error:CODE`.
    pub r#type: String,
    pub title: String,
    pub status: u16,
    pub code: Code,
    /// The cause and the remedy.
    pub detail: String,
}

impl From<Error> for Problem {
    fn from(Error { code, detail }: Error) -> Self {
        let (status, title) = status_and_title(code);
        Self { r#type: format!("urn:forebear:error:{code}"), title: title.into(), status, code, detail }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        if self.code == Code::Internal {
            tracing::error!(error = %self, "request failed");
        }
        let (code, problem) = (self.code, Problem::from(self));
        let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, [(header::CONTENT_TYPE, MEDIA_TYPE)], Json(problem)).into_response();
        let advice = match code {
            Code::Unauthorized => Some((header::WWW_AUTHENTICATE, "Bearer")),
            Code::Unavailable => Some((header::RETRY_AFTER, "2")),
            Code::RateLimited => Some((header::RETRY_AFTER, "1")),
            Code::QueueFull => Some((header::RETRY_AFTER, "10")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// Any operation may answer with a problem.
pub fn describe_errors(document: &mut OpenApi) {
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let response = ResponseBuilder::new().description("An error").content(MEDIA_TYPE, content).build();
    for (_, _, operation) in super::operations(document) {
        operation.responses.responses.insert("default".into(), response.clone().into());
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_lists_every_code_with_its_status() {
        let manual = include_str!("../../docs/api.md");
        for code in Code::iter() {
            assert!(manual.contains(&format!("| `{code}` | {} |", status_and_title(code).0)), "{code}");
        }
    }
}
