//! Reads request bodies within their limits, and tells a plain one from a form or an archive.

use std::{io::Read, time::Duration};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::{FromRequest, Multipart, Request, multipart::MultipartError},
    http::{HeaderMap, header},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    App,
    files::{Fields, Files, MAX_PARTS},
};
use crate::{
    checkpoint::archive::{Packing, SNIFF_BYTES},
    datasets::{self, NamedFile},
    domain::{Code, Error, Result, ensure, fail},
    store::Project,
};

pub const MAX_JSON_BYTES: usize = 8 << 20;
const SMALL_BODY_BYTES: u64 = 64 << 10;

/// How long a client may send nothing in the middle of a body.
const PATIENCE: Duration = Duration::from_secs(120);

pub type Chunks = BoxStream<'static, Result<Bytes>>;

pub enum Received {
    Plain(Vec<u8>),
    Files(Files),
}

/// The body's chunks, failing once it is over `limit`, stalls, or the server stops.
pub fn chunks(app: &App, headers: &HeaderMap, body: Body, limit: u64) -> Result<Chunks> {
    let too_large = move || Code::TooLarge.because(format!("the body is over the limit of {} MiB", limit >> 20));
    let declared = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large());
    }
    let start = (body.into_data_stream(), app.stopping.clone(), 0);
    let chunks = futures::stream::try_unfold(start, move |(mut body, stopping, total)| async move {
        match stopping.run_until_cancelled(tokio::time::timeout(PATIENCE, body.try_next())).await {
            None => fail!(Unavailable, "the server is stopping; send the request again when it is back"),
            Some(Err(_)) => fail!(BadUpload, "nothing arrived for {} s; send the request again", PATIENCE.as_secs()),
            Some(Ok(Err(error))) => fail!(BadUpload, "the body was cut short ({error}); send it again"),
            Some(Ok(Ok(None))) => Ok(None),
            Some(Ok(Ok(Some(chunk)))) => {
                let total = total + chunk.len() as u64;
                if total > limit { Err(too_large()) } else { Ok(Some((chunk, (body, stopping, total)))) }
            }
        }
    });
    Ok(chunks.fuse().boxed())
}

async fn collect(mut chunks: Chunks, mut bytes: Vec<u8>, limit: usize) -> Result<Vec<u8>> {
    while let Some(chunk) = chunks.try_next().await? {
        bytes.extend(chunk);
        ensure!(
            bytes.len() <= limit,
            TooLarge,
            "the body is over the limit of {} MiB (a checkpoint goes as a multipart form, tar or zip)",
            limit >> 20
        );
    }
    Ok(bytes)
}

fn is_form(headers: &HeaderMap) -> bool {
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"multipart/form-data"))
}

async fn form(parts: axum::http::request::Parts, chunks: Chunks) -> Result<Multipart> {
    // The parser buffers all that is ready, which from a fast sender is without end. It also
    // fails if the end comes in one go with the first boundary, so there is a pause before the end too.
    let one_by_one = chunks.chain(futures::stream::iter([Ok(Bytes::new())])).then(async |chunk| {
        tokio::task::yield_now().await;
        chunk
    });
    let form = Multipart::from_request(Request::from_parts(parts, Body::from_stream(one_by_one)), &()).await;
    form.map_err(|rejection| Code::BadUpload.because(rejection.body_text()))
}

impl From<MultipartError> for Error {
    fn from(error: MultipartError) -> Self {
        let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let ours = causes.find_map(|cause| cause.downcast_ref::<Self>()).cloned();
        ours.unwrap_or_else(|| {
            Code::BadUpload
                .because(format!("the form is damaged or was cut short ({}); send it again", error.body_text()))
        })
    }
}

pub async fn json(app: &App, request: Request) -> Result<Vec<u8>> {
    let _slot = slot_unless_small(app, &request)?;
    whole(app, request, MAX_JSON_BYTES).await
}

/// Bodies that arrive slowly could otherwise fill the memory.
pub fn slot_unless_small(app: &App, request: &Request) -> Result<Option<OwnedSemaphorePermit>> {
    let small = request.body().size_hint().upper().is_some_and(|bytes| bytes <= SMALL_BODY_BYTES);
    request
        .extensions()
        .get::<Project>()
        .filter(|_| !small)
        .map(|project| app.limits.upload_slot(project.id))
        .transpose()
}

pub async fn whole(app: &App, request: Request, limit: usize) -> Result<Vec<u8>> {
    let (parts, body) = request.into_parts();
    collect(chunks(app, &parts.headers, body, limit as u64)?, Vec::new(), limit).await
}

pub async fn json_or_files(app: &App, request: Request) -> Result<Received> {
    receive(app, request, app.limits.settings.upload_bytes, MAX_JSON_BYTES).await
}

/// Tells an archive from a plain body by its first bytes.
async fn receive(app: &App, request: Request, files_limit: u64, plain_limit: usize) -> Result<Received> {
    let (parts, body) = request.into_parts();
    let mut chunks = chunks(app, &parts.headers, body, files_limit)?;
    if is_form(&parts.headers) {
        return Ok(Received::Files(Files::Form(form(parts, chunks).await?.into())));
    }
    let start = first_bytes(&mut chunks).await?;
    Ok(match Packing::sniff(&start)? {
        Some(packing) => Received::Files(Files::archive(packing, start, chunks)),
        None => Received::Plain(collect(chunks, start, plain_limit).await?),
    })
}

async fn first_bytes(chunks: &mut Chunks) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    while start.len() < SNIFF_BYTES
        && let Some(chunk) = chunks.try_next().await?
    {
        start.extend(chunk);
    }
    Ok(start)
}

/// Of a file that must be an archive.
pub fn packing_of(start: &[u8]) -> Result<Packing> {
    Packing::sniff(start)?.ok_or_else(|| Code::BadUpload.because("the file is not a tar, tar.gz, tar.zst, zip or GGUF"))
}

pub async fn archive(mut chunks: Chunks) -> Result<Files> {
    let start = first_bytes(&mut chunks).await?;
    Ok(Files::archive(packing_of(&start)?, start, chunks))
}

/// A small set's files, in memory: the parts of a form, the files of an archive, or else the body itself.
pub async fn small_files(app: &App, request: Request) -> Result<(Vec<NamedFile>, Fields)> {
    let limit = datasets::MAX_BYTES;
    let files = match receive(app, request, limit as u64, limit).await? {
        Received::Plain(bytes) => return Ok((vec![NamedFile { name: String::new(), bytes }], Vec::new())),
        Received::Files(files) => files,
    };
    let (scratch, mut room) = (app.scratch.clone(), limit as u64);
    let read = move || {
        let mut all = Vec::new();
        let (fields, links) = files.read(&scratch, &mut |name, content| {
            let mut bytes = Vec::new();
            let size = content.take(room + 1).read_to_end(&mut bytes)? as u64;
            ensure!(
                size <= room && all.len() < MAX_PARTS,
                TooLarge,
                "a set may have {MAX_PARTS} files and {} MiB",
                limit >> 20
            );
            ensure!(name != "[Content_Types].xml", BadDataset, "the file is a workbook; save it as CSV UTF-8");
            room -= size;
            all.push(NamedFile { name: name.into(), bytes });
            Ok(())
        })?;
        ensure!(links.is_empty(), BadUpload, "the archive holds links; pack what they point to, as `tar ch` does");
        Ok((all, fields))
    };
    tokio::task::spawn_blocking(read).await.map_err(Error::internal)?
}
