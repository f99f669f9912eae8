//! The files of a form or an archive, read one at a time as they arrive.

use std::{io::Read, path::Path};

use axum::{body::Bytes, extract::Multipart};
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};
use uuid::Uuid;

use super::{App, receive::Chunks};
use crate::{
    checkpoint::{
        archive::{Links, Packing, SNIFF_BYTES, unpack},
        worth_keeping,
    },
    domain::{Code, Error, Result, ensure, fail},
    library::upload::Intake,
    store::{Project, UploadRow},
};

const MAX_FIELD_BYTES: u64 = 4096;
pub const MAX_PARTS: usize = 10_000;

/// Files that have not been read yet.
pub enum Files {
    Form(Box<Multipart>),
    Archive(Packing, Chunks),
}

/// A form's fields other than its files.
pub type Fields = Vec<(String, String)>;

type Visit<'a> = dyn FnMut(&str, &mut dyn Read) -> Result<()> + 'a;

impl Files {
    pub fn archive(packing: Packing, start: Vec<u8>, rest: Chunks) -> Self {
        Self::Archive(packing, futures::stream::iter([Ok(start.into())]).chain(rest).boxed())
    }

    /// Shows each file to `visit` as it arrives. It blocks.
    pub fn read(self, scratch: &Path, visit: &mut Visit<'_>) -> Result<(Fields, Links)> {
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
