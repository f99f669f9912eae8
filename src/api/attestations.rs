//! Signed results, and the key that checks them.

use axum::{
    Extension, Json,
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
};
use serde_json::{Value, json};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::{Path, Prefer},
    jobs::succeeded,
};
use crate::{
    domain::{Error, Result},
    report::attestation::{Envelope, Signer, statement},
    store::Project,
};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_attestation)).routes(routes!(get_signing_key))
}

/// A job's request and result as an in-toto statement, signed in a DSSE envelope.
#[utoipa::path(get, path = "/v1/jobs/{id}/attestation", tag = "jobs", params(("id" = Uuid, Path), Prefer), responses((status = 200, description = "The envelope", body = Envelope)))]
async fn get_attestation(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<Json<Envelope>> {
    let ((job, result), signer) =
        (succeeded(&app, &project, id, &headers).await?, Signer::new(project.signing_key().await?));
    let sign = move || {
        let [request, result] = [&job.request, &result].map(|text| serde_json::from_str::<Value>(text));
        let about = json!({"job": id, "kind": job.kind, "label": job.label, "finished_at": job.finished_at, "request": request?, "result": result?});
        signer.sign(&statement(about))
    };
    tokio::task::spawn_blocking(sign).await.map_err(Error::internal)?.map(Json)
}

/// The public key of this project's attestations: Ed25519, in PEM form.
#[utoipa::path(get, path = "/v1/signing-key", tag = "jobs", responses((status = 200, description = "The key", content((String = "application/x-pem-file")))))]
async fn get_signing_key(Extension(project): Extension<Project>) -> Result<impl IntoResponse> {
    Ok(([(header::CONTENT_TYPE, "application/x-pem-file")], Signer::new(project.signing_key().await?).public_pem()?))
}
