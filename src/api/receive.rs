//! Reads request bodies: small ones whole, and forms and archives a file at a time.

use std::{io::Read, path::Path, time::Duration};

use axum::{
    body::{Body, Bytes},
    extract::{FromRequest, Multipart, Request, multipart::MultipartError},
    http::{HeaderMap, header},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};
use uuid::Uuid;

use super::App;
use crate::{
    checkpoint::{
        archive::{Links, Packing, SNIFF_BYTES, unpack},
        worth_keeping,
    },
    datasets::{self, NamedFile},
    domain::{Code, Error, Result, ensure, fail},
    library::upload::Intake,
    store::{Project, UploadRow},
};

pub const MAX_JSON_BYTES: usize = 8 << 20;
const MAX_FIELD_BYTES: u64 = 4096;
const MAX_PARTS: usize = 10_000;

/// How long a client may send nothing in the middle of a body.
const PATIENCE: Duration = Duration::from_secs(120);

pub type Chunks = BoxStream<'static, Result<Bytes>>;

pub enum Received {
    Plain(Vec<u8>),
    Files(Files),
}

/// Files that have not been read yet.
pub enum Files {
    Form(Box<Multipart>),
    Archive(Packing, Chunks),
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
    // The parser buffers all that is ready, which from a fast sender is without end.
    let one_by_one = chunks.then(async |chunk| {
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
    whole(app, request, MAX_JSON_BYTES).await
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

/// A form's fields other than its files.
pub type Fields = Vec<(String, String)>;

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

type Visit<'a> = dyn FnMut(&str, &mut dyn Read) -> Result<()> + 'a;

impl Files {
    fn archive(packing: Packing, start: Vec<u8>, rest: Chunks) -> Self {
        Self::Archive(packing, futures::stream::iter([Ok(start.into())]).chain(rest).boxed())
    }

    /// Shows each file to `visit` as it arrives. It blocks.
    fn read(self, scratch: &Path, visit: &mut Visit<'_>) -> Result<(Fields, Links)> {
        let mut form = match self {
            Self::Archive(packing, chunks) => {
                return unpack(packing, reader(chunks), scratch, visit).map(|links| (Vec::new(), links));
            }
            Self::Form(form) => form,
        };
        let (mut fields, mut links) = (Vec::new(), Links::new());
        while let Some(part) = Handle::current().block_on(form.next_field())? {
            let (field, name) = (part.name().unwrap_or("").to_owned(), part.file_name().map(String::from));
            let mut content = reader(part.err_into());
            match name {
                Some(name) => links.extend(read_part(&name, &mut content, scratch, visit)?),
                None => fields.push(text_field(field, content)?),
            }
            ensure!(fields.len() + links.len() <= MAX_PARTS, TooLarge, "the form has over {MAX_PARTS} fields");
        }
        Ok((fields, links))
    }

    /// Hands each file to `intake` as it arrives. It blocks.
    pub fn read_into(self, intake: &mut Intake, scratch: &Path) -> Result<Fields> {
        let (fields, links) = self.read(scratch, &mut |name, file| intake.add(name, file))?;
        intake.link(links).map(|()| fields)
    }

    /// Stores the files as the checkpoint upload `id`.
    pub async fn store(self, app: &App, project: Project, id: Uuid) -> Result<(UploadRow, Fields)> {
        let (scratch, limit) = (app.scratch.clone(), app.limits.settings.upload_bytes);
        let take_in = move || {
            let mut intake = Intake::new(project, id, worth_keeping, limit, Handle::current());
            let fields = self.read_into(&mut intake, &scratch)?;
            Ok((intake.finish_model()?, fields))
        };
        tokio::task::spawn_blocking(take_in).await.map_err(Error::internal)?
    }
}

fn reader(chunks: impl futures::Stream<Item = Result<Bytes>> + Unpin) -> impl Read {
    SyncIoBridge::new(StreamReader::new(chunks.map_err(std::io::Error::other)))
}

/// A part named like an archive is unpacked, so that `-F file=@model.tar` does what it seems to.
fn read_part(name: &str, content: &mut impl Read, scratch: &Path, visit: &mut Visit<'_>) -> Result<Links> {
    if ![".tar", ".tar.gz", ".tgz", ".tar.zst", ".zip", ".npz"]
        .iter()
        .any(|ending| name.to_lowercase().ends_with(ending))
    {
        return visit(name, content).map(|()| Links::new());
    }
    let mut start = Vec::new();
    content.take(SNIFF_BYTES as u64).read_to_end(&mut start)?;
    let Some(packing) = Packing::sniff(&start)? else {
        fail!(BadUpload, "{name:?} is not the archive that its name says")
    };
    unpack(packing, start.as_slice().chain(content), scratch, visit)
}

fn text_field(field: String, content: impl Read) -> Result<(String, String)> {
    ensure!(field != "file", BadUpload, "a `file` part has no file name; with curl, write -F file=@PATH");
    let mut value = Vec::new();
    content.take(MAX_FIELD_BYTES + 1).read_to_end(&mut value)?;
    ensure!(
        value.len() as u64 <= MAX_FIELD_BYTES,
        TooLarge,
        "the form field {field:?} is over {MAX_FIELD_BYTES} bytes"
    );
    let value = String::from_utf8(value)
        .map_err(|_| Code::InvalidRequest.because(format!("the form field {field:?} is not UTF-8 text")))?;
    Ok((field, value))
}
