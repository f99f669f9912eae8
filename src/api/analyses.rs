//! The routes that start an analysis.

use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    App,
    extract::{Prefer, Repetition},
    submit::{Submission, Submitted},
    uploads::{Archive, UploadForm},
};
use crate::{
    domain::{Depth, Label, ModelName, Result},
    jobs::{
        attribution::AttributionRequest, comparison::ComparisonRequest, discovery::DiscoveryRequest,
        projection::ProjectionRequest, spectral::SpectralRequest, sweep::SweepRequest,
    },
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(attribute))
        .routes(routes!(discover))
        .routes(routes!(sweep))
        .routes(routes!(project))
        .routes(routes!(report_spectrum))
        .routes(routes!(compare))
}

/// The fields of the JSON request, for when the body is a checkpoint.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the options")]
struct UploadOptions {
    against: Option<Vec<ModelName>>,
    depth: Option<Depth>,
    probe_set: Option<String>,
    claimed_base: Option<ModelName>,
    label: Option<Label>,
}

/// Find which reference a suspect descends from.
///
/// The body is JSON, or else the suspect itself, with the options in the query string or the form.
#[utoipa::path(
    post, path = "/v1/attributions", tag = "analyses", params(Prefer, Repetition, UploadOptions), responses(Submitted),
    request_body(content((AttributionRequest = "application/json"), (UploadForm = "multipart/form-data"), (Archive = "application/octet-stream")))
)]
async fn attribute(submission: Submission) -> Result<Submitted> {
    submission.json_or_checkpoint::<AttributionRequest>("suspect").await
}

/// Find a model's invariant subspaces and zones.
#[utoipa::path(post, path = "/v1/discoveries", tag = "analyses", params(Prefer, Repetition), request_body = DiscoveryRequest, responses(Submitted))]
async fn discover(submission: Submission) -> Result<Submitted> {
    submission.json::<DiscoveryRequest>().await
}

/// Patch invariant and nuisance components over a grid, and measure the change of the output.
#[utoipa::path(post, path = "/v1/sweeps", tag = "analyses", params(Prefer, Repetition), request_body = SweepRequest, responses(Submitted))]
async fn sweep(submission: Submission) -> Result<Submitted> {
    submission.json::<SweepRequest>().await
}

/// Place new text in a discovery's subspaces.
#[utoipa::path(post, path = "/v1/projections", tag = "analyses", params(Prefer, Repetition), request_body = ProjectionRequest, responses(Submitted))]
async fn project(submission: Submission) -> Result<Submitted> {
    submission.json::<ProjectionRequest>().await
}

/// Find where concept directions lie in the spectrum of a model's unembedding covariance.
#[utoipa::path(post, path = "/v1/spectral-reports", tag = "analyses", params(Prefer, Repetition), request_body = SpectralRequest, responses(Submitted))]
async fn report_spectrum(submission: Submission) -> Result<Submitted> {
    submission.json::<SpectralRequest>().await
}

/// Compare several models.
#[utoipa::path(post, path = "/v1/comparisons", tag = "analyses", params(Prefer, Repetition), request_body = ComparisonRequest, responses(Submitted))]
async fn compare(submission: Submission) -> Result<Submitted> {
    submission.json::<ComparisonRequest>().await
}
