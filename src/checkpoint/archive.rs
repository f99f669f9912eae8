//! Unpacks an uploaded archive as it arrives, one file at a time.

use std::{
    cell::Cell,
    io::{self, Read, Seek},
    path::{Component, Path},
};

use itertools::Itertools;

use crate::domain::{Code, Error, Result, ensure, fail};

/// How many bytes of a body tell its kind.
pub const SNIFF_BYTES: usize = 512;

/// Weights barely compress, so an archive that grows past this ratio and allowance is a bomb.
const MAX_EXPANSION: u64 = 100;
const EXPANSION_ALLOWANCE: u64 = 256 << 20;

/// The most that may lie between two files' data: padding, headers and long names.
const MAX_HEADER_BYTES: u64 = 1 << 20;

const MAX_LINKS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Tar,
    TarGzip,
    TarZstd,
    Zip,
    /// Not an archive, but a whole model in one file.
    Gguf,
}

impl Packing {
    /// Known by its first bytes, since curl sends no useful content type. `None` may be JSON.
    pub fn sniff(start: &[u8]) -> Result<Option<Self>> {
        Ok(Some(match start {
            _ if start.get(257..262) == Some(b"ustar") && start.contains(&0) => Self::Tar,
            [0x1f, 0x8b, ..] => Self::TarGzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::TarZstd,
            [b'P', b'K', 3, 4, ..] => Self::Zip,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [b'B', b'Z', b'h', b'1'..=b'9', ..]
            | [0xfd, b'7', b'z', b'X', b'Z', ..]
            | [b'7', b'z', 0xbc, 0xaf, ..]
            | [b'R', b'a', b'r', b'!', ..] => {
                fail!(
                    UnsupportedFormat,
                    "the body is packed by bzip2, xz, 7z or RAR; send a tar, tar.gz, tar.zst or zip"
                )
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
                fail!(
                    MissingFile,
                    "the body is a lone safetensors file; send the whole folder, with config.json and tokenizer.json, as a tar"
                )
            }
            _ => return Ok(None),
        }))
    }
}

/// A path inside an upload, with forward slashes and no way out of its folder.
pub fn clean_path(path: &str) -> Result<String> {
    let slashed = path.replace('\\', "/");
    let parts = Path::new(&slashed).components().collect_vec();
    ensure!(
        path.len() <= 1024 && !path.contains(char::is_control) && !parts.contains(&Component::ParentDir),
        BadUpload,
        "the upload names a file {:?}, which is too long, holds control characters or leaves its folder",
        path.chars().take(100).collect::<String>()
    );
    let names = parts.iter().filter_map(|part| if let Component::Normal(name) = part { name.to_str() } else { None });
    Ok(names.format("/").to_string())
}

/// Calls `check` with the size of each read, and fails when it does.
pub struct Metered<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(u64) -> Result<()>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer).map_err(|error| io::Error::other(damaged(error)))?;
        (self.1)(count as u64).map_err(io::Error::other)?;
        Ok(count)
    }
}

fn damaged(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        Code::BadUpload.because(format!("the upload is damaged or was cut short ({error}); send it again"))
    })
}

/// Each link of an archive, with the path in the archive that it leads to.
pub type Links = Vec<(String, String)>;

/// Shows each file of an archive to `visit`. A zip, which is read from its end, waits in `scratch`.
pub fn unpack(
    packing: Packing,
    body: impl Read,
    scratch: &Path,
    mut visit: impl FnMut(&str, &mut dyn Read) -> Result<()>,
) -> Result<Links> {
    let (packed, unpacked) = (Cell::new(0), Cell::new(0));
    let mut body = Metered(body, |count| {
        packed.update(|total| total + count);
        Ok(())
    });
    let expand = |count| {
        unpacked.update(|total| total + count);
        let allowed = EXPANSION_ALLOWANCE + MAX_EXPANSION * packed.get();
        ensure!(
            unpacked.get() <= allowed,
            TooLarge,
            "the archive expands to over {MAX_EXPANSION} times its size; send it uncompressed"
        );
        Ok(())
    };
    match packing {
        Packing::Gguf => visit("model.gguf", &mut body).map(|()| Links::new()),
        Packing::Tar => untar(body, &mut visit),
        Packing::TarGzip => untar(Metered(flate2::read::MultiGzDecoder::new(body), expand), &mut visit),
        Packing::TarZstd => untar(Metered(zstd::Decoder::new(body)?, expand), &mut visit),
        Packing::Zip => {
            let mut spool = tempfile::tempfile_in(scratch)?;
            io::copy(&mut body, &mut spool)?;
            unzip(spool, |name, file| visit(name, &mut Metered(file, expand)))
        }
    }
}

/// Notes a link that a model could need. It is never followed on the disk, and must stay inside the archive.
fn note_link(links: &mut Links, name: String, from_root: bool, target: &[u8]) -> Result<()> {
    if !super::worth_keeping(&name) {
        return Ok(());
    }
    let (target, mut parts) = (String::from_utf8_lossy(target), name.split('/').collect_vec());
    parts.truncate(if from_root { 0 } else { parts.len() - 1 });
    let mut inside = !target.is_empty() && target.len() <= 1024 && !target.starts_with('/');
    for part in target.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == ".." { inside &= parts.pop().is_some() } else { parts.push(part) }
    }
    ensure!(
        inside,
        BadUpload,
        "{name} is a link that leaves the archive, or a special file; pack what it points to, as `tar ch` does"
    );
    ensure!(links.len() < MAX_LINKS, TooLarge, "the archive holds over {MAX_LINKS} links");
    let target = parts.join("/");
    links.push((name, target));
    Ok(())
}

fn untar(stream: impl Read, visit: &mut impl FnMut(&str, &mut dyn Read) -> Result<()>) -> Result<Links> {
    let mut links = Links::new();
    // The library reads a long name whole, so what it may read between files is bounded here.
    let header_bytes = Cell::new(Some(0));
    let mut archive = tar::Archive::new(Metered(stream, |count| {
        header_bytes.update(|total| total.map(|total| total + count));
        ensure!(
            header_bytes.get().is_none_or(|total| total <= MAX_HEADER_BYTES),
            BadUpload,
            "the archive has a header of over 1 MiB"
        );
        Ok(())
    }));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let (name, kind, size) =
            (clean_path(&String::from_utf8_lossy(&entry.path_bytes()))?, entry.header().entry_type(), entry.size());
        if kind.is_file() || kind.is_contiguous() {
            header_bytes.set(None);
            let mut received = 0;
            let mut file = Metered(&mut entry, |count| {
                received += count;
                ensure!(
                    count > 0 || received == size,
                    BadUpload,
                    "the archive is truncated inside {name}; send it again"
                );
                Ok(())
            });
            visit(&name, &mut file)?;
            io::copy(&mut file, &mut io::sink())?;
        } else if !kind.is_dir() {
            note_link(&mut links, name, kind.is_hard_link(), &entry.link_name_bytes().unwrap_or_default())?;
        }
        header_bytes.set(Some(0));
    }
    // A compressed stream's checksum comes last.
    header_bytes.set(None);
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(links)
}

fn unzip(file: impl Read + Seek, mut visit: impl FnMut(&str, &mut dyn Read) -> Result<()>) -> Result<Links> {
    let mut links = Links::new();
    let unreadable = |error: zip::result::ZipError| damaged(error.into());
    let mut archive = zip::ZipArchive::new(file).map_err(unreadable)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(unreadable)?;
        let name = clean_path(&String::from_utf8_lossy(entry.name_raw()))?;
        if entry.is_symlink() {
            let mut target = Vec::new();
            entry.take(2048).read_to_end(&mut target).map_err(damaged)?;
            note_link(&mut links, name, false, &target)?;
        } else if !entry.is_dir() {
            visit(&name, &mut entry)?;
        }
    }
    Ok(links)
}
