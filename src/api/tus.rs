//! Resumable uploads by tus 1.0, with its creation, expiration and termination extensions.
//!
//! The file is a checkpoint as one archive or GGUF. When its last byte has come, it is `upload:ID`.

use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderMap, HeaderName, StatusCode, header},
    middleware,
    response::{AppendHeaders, IntoResponse, Response},
};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    App,
    extract::Path,
    receive::{self, Chunks},
    uploads::Archive,
};
use crate::{
    checkpoint::archive::SNIFF_BYTES,
    domain::{Code, Error, Result, ensure},
    store::{Project, Resumable},
};

const VERSION: &str = "1.0.0";
const MEDIA_TYPE: &str = "application/offset+octet-stream";
/// A request's body is stored in parts of this size as it arrives, so a crash loses no more.
const PART_BYTES: usize = 16 << 20;
const MAX_METADATA_BYTES: usize = 4096;

pub fn routes() -> OpenApiRouter<App> {
    let router = OpenApiRouter::new().routes(routes!(describe_tus, begin_tus)).routes(routes!(
        get_tus_offset,
        continue_tus,
        delete_tus
    ));
    router.layer(middleware::map_response(async |response: Response| {
        ([("tus-resumable", VERSION), ("tus-version", VERSION)], response)
    }))
}

fn check_version(headers: &HeaderMap) -> Result<()> {
    ensure!(
        headers.get("tus-resumable").is_some_and(|sent| sent == VERSION),
        PreconditionFailed,
        "send `Tus-Resumable: {VERSION}`"
    );
    Ok(())
}

fn number(headers: &HeaderMap, name: &str) -> Result<u64> {
    let value = headers.get(name).and_then(|value| value.to_str().ok()?.parse().ok());
    value.ok_or_else(|| Code::InvalidRequest.because(format!("send the header {name}, a number of bytes")))
}

fn state(upload: &Resumable) -> AppendHeaders<Vec<(HeaderName, String)>> {
    let headers = [
        ("upload-offset", Some(upload.received.to_string())),
        ("upload-length", Some(upload.length.to_string())),
        ("upload-expires", Some(upload.expires_at.format("%a, %d %b %Y %H:%M:%S GMT").to_string())),
        ("upload-metadata", upload.metadata.clone()),
        ("cache-control", Some("no-store".into())),
    ];
    AppendHeaders(
        headers.into_iter().filter_map(|(name, value)| Some((HeaderName::from_static(name), value?))).collect(),
    )
}

/// Say which parts of tus are supported.
#[utoipa::path(options, path = "/v1/tus", tag = "uploads", responses((status = 204, description = "In `Tus-Version`, `Tus-Extension` and `Tus-Max-Size`")))]
async fn describe_tus(State(app): State<App>) -> impl IntoResponse {
    let size = app.limits.settings.upload_bytes.to_string();
    (StatusCode::NO_CONTENT, [("tus-extension", "creation,expiration,termination".into()), ("tus-max-size", size)])
}

/// Begin a resumable upload of a tar, tar.gz, tar.zst, zip or GGUF. `Location` ends in its id.
#[utoipa::path(
    post, path = "/v1/tus", tag = "uploads",
    params(("Tus-Resumable" = String, Header, example = "1.0.0"), ("Upload-Length" = u64, Header, minimum = 1), ("Upload-Metadata" = Option<String>, Header, nullable = false)),
    responses((status = 201, description = "Begun"))
)]
async fn begin_tus(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    check_version(&headers)?;
    let (length, limit) = (number(&headers, "Upload-Length")?, app.limits.settings.upload_bytes);
    ensure!(length > 0, InvalidRequest, "Upload-Length is 0, and a checkpoint is not empty");
    ensure!(length <= limit, TooLarge, "the upload is over the limit of {} MiB", limit >> 20);
    let metadata =
        headers.get("upload-metadata").and_then(|value| value.to_str().ok()).filter(|value| !value.is_empty());
    ensure!(
        metadata.is_none_or(|text| text.len() <= MAX_METADATA_BYTES),
        TooLarge,
        "Upload-Metadata is over {MAX_METADATA_BYTES} bytes"
    );
    let upload = project.begin_resumable(length, metadata).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/tus/{}", upload.id))], state(&upload)))
}

/// Say in `Upload-Offset` how much has been stored.
#[utoipa::path(
    head, path = "/v1/tus/{id}", tag = "uploads", params(("id" = Uuid, Path), ("Tus-Resumable" = String, Header, example = "1.0.0")),
    responses((status = 200, description = "The offset"))
)]
async fn get_tus_offset(
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    check_version(&headers)?;
    Ok(state(&project.resumable(id).await?))
}

/// Send more. The request that brings the last byte answers once the checkpoint is unpacked as `upload:ID`.
#[utoipa::path(
    patch, path = "/v1/tus/{id}", tag = "uploads",
    params(("id" = Uuid, Path), ("Tus-Resumable" = String, Header, example = "1.0.0"), ("Upload-Offset" = u64, Header)),
    request_body(content((Archive = "application/offset+octet-stream"))), responses((status = 204, description = "Stored"))
)]
async fn continue_tus(
    State(app): State<App>,
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    request: Request,
) -> Result<impl IntoResponse> {
    let (parts, body) = request.into_parts();
    check_version(&parts.headers)?;
    let (upload, offset) = (project.resumable(id).await?, number(&parts.headers, "Upload-Offset")?);
    ensure!(
        parts.headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == MEDIA_TYPE),
        UnsupportedMediaType,
        "send `Content-Type: {MEDIA_TYPE}`"
    );
    ensure!(offset == upload.received, OffsetMismatch, "the upload is at offset {}, not {offset}", upload.received);
    let (slot, chunks) =
        (app.limits.upload_slot(project.id)?, receive::chunks(&app, &parts.headers, body, upload.length - offset)?);
    // On its own task, so that what came before a client vanished is kept.
    let taking = tokio::spawn(async move {
        let (outcome, _slot) = (take_in(&app, &project, upload, chunks).await, slot);
        outcome
    });
    Ok((StatusCode::NO_CONTENT, state(&taking.await.map_err(Error::internal)??)))
}

async fn take_in(app: &App, project: &Project, mut upload: Resumable, mut chunks: Chunks) -> Result<Resumable> {
    let mut part = BytesMut::new();
    loop {
        let next = chunks.try_next().await;
        let ended = !matches!(next, Ok(Some(_)));
        part.extend(next.iter().flatten().cloned());
        if upload.received == 0 && part.len() >= SNIFF_BYTES {
            receive::packing_of(&part[..SNIFF_BYTES])?;
        }
        let whole = upload.received + part.len() as u64 == upload.length;
        if whole && !part.is_empty() {
            return unpack(app, project, &upload, part.freeze())
                .await
                .map(|()| Resumable { received: upload.length, ..upload });
        }
        if part.len() >= PART_BYTES || (ended && !part.is_empty()) {
            project.append_part(&mut upload, part.split().freeze()).await?;
        }
        if ended {
            return next.map(|_| upload);
        }
    }
}

/// The last part counts as received only once this has succeeded, so a client that resumes after a crash sends it again.
async fn unpack(app: &App, project: &Project, upload: &Resumable, last: Bytes) -> Result<()> {
    let blobs = project.blobs.clone();
    let read = move |key: String| {
        let blobs = blobs.clone();
        async move { blobs.read(&key).await }
    };
    let chunks: Chunks =
        stream::iter(project.parts(upload).await?).then(read).try_flatten().chain(stream::iter([Ok(last)])).boxed();
    let unpacking = async { receive::archive(chunks).await?.store(app, project.clone(), upload.id).await };
    match unpacking.await {
        // Another request with the same part may have been quicker.
        Err(error) if project.upload(upload.id).await?.is_none() => {
            // A fault of the server's may pass, and one of the file's will not.
            if !error.stops_the_job() && error.code != Code::Internal {
                project.delete_resumable(upload.id).await?;
            }
            Err(error)
        }
        _ => {
            project.delete_released_blobs().await;
            Ok(())
        }
    }
}

/// Give up a resumable upload, and delete what it has stored. One that has become an upload stays so.
#[utoipa::path(
    delete, path = "/v1/tus/{id}", tag = "uploads", params(("id" = Uuid, Path), ("Tus-Resumable" = String, Header, example = "1.0.0")),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_tus(
    Extension(project): Extension<Project>,
    Path(id): Path<Uuid>,
    headers: HeaderMap,
) -> Result<StatusCode> {
    check_version(&headers)?;
    project.delete_resumable(project.resumable(id).await?.id).await.map(|()| StatusCode::NO_CONTENT)
}
