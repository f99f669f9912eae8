//! One open file of a model.
//!
//! Files are read by offset rather than mapped: a mapped file that someone truncates kills the
//! process, and its pages count towards the process's memory.

use std::{
    fs::{File, Metadata},
    io::{self, BufReader, ErrorKind, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use sha2::{Digest as _, Sha256};

use crate::domain::{Code, Digest, Progress, Result, ensure};

/// Timestamps are coarse, so a file changed this recently could change again and look the same.
const SETTLING_TIME: Duration = Duration::from_secs(2);

pub struct SourceFile {
    pub name: String,
    path: PathBuf,
    file: File,
    opened: Metadata,
    settled: bool,
}

fn stamp(metadata: &Metadata) -> String {
    let m = metadata;
    format!("{} {} {} {}.{} {}.{}", m.dev(), m.ino(), m.len(), m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec())
}

impl SourceFile {
    pub fn open(name: &str, path: &Path) -> Result<Self> {
        let unreadable = |error| Code::MissingFile.because(format!("{name} cannot be read: {error}"));
        // Opening a pipe would wait for ever.
        ensure!(path.metadata().map_err(unreadable)?.is_file(), MissingFile, "{name} is not a regular file");
        let file = File::open(path).map_err(unreadable)?;
        let opened = file.metadata()?;
        let changed = UNIX_EPOCH + Duration::new(opened.ctime().max(0) as u64, opened.ctime_nsec() as u32);
        let settled = SystemTime::now().duration_since(changed).is_ok_and(|age| age > SETTLING_TIME);
        Ok(Self { name: name.into(), path: path.into(), file, opened, settled })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.opened.len()
    }

    /// A key under which the file's hash may be cached, if any change is sure to alter it.
    pub fn cache_key(&self) -> Option<String> {
        self.settled.then(|| stamp(&self.opened))
    }

    /// Fails if the file was written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata()?;
        // Unlinking moves the change time too, but leaves what an open handle reads as it was.
        let unlinked = now.nlink() < self.opened.nlink() && now.modified()? == self.opened.modified()?;
        ensure!(unlinked || stamp(&now) == stamp(&self.opened), ModelChanged, "{}", self.changed());
        Ok(())
    }

    /// Whether only this handle still keeps the file's bytes on the disk.
    pub fn is_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|now| now.nlink() == 0)
    }

    fn changed(&self) -> String {
        format!("{} changed while it was being read; submit the job again when it is complete", self.name)
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Code::ModelChanged.because(self.changed()),
            _ => error.into(),
        })
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// For formats whose headers are read in order.
    pub(super) fn reader(&self) -> BufReader<Reader<'_>> {
        BufReader::with_capacity(32 << 10, Reader { source: self, at: 0 })
    }

    /// Shows a range to `visit` in pieces that fit the processor's cache.
    fn scan(&self, offset: u64, length: u64, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const PIECE: usize = 256 << 10;
        let mut buffer = vec![0; PIECE.min(length as usize)];
        for start in (0..length).step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min((length - start) as usize)];
            self.read_at(piece, offset + start)?;
            visit(piece)?;
        }
        Ok(())
    }

    pub fn hash(&self, progress: &Progress) -> Result<Digest> {
        let (mut hasher, mut done) = (Sha256::new(), 0);
        self.scan(0, self.size(), |piece| {
            hasher.update(piece);
            done += piece.len();
            progress.step(done, self.size() as usize)
        })?;
        self.check_unchanged()?;
        Ok(hasher.into())
    }
}

/// Has a position of its own, since the file is shared between threads.
pub(super) struct Reader<'a> {
    source: &'a SourceFile,
    at: u64,
}

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.file.read_at(buffer, self.at)?;
        self.at += count as u64;
        Ok(count)
    }
}

impl io::Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let (origin, step) = match to {
            SeekFrom::Start(at) => (at, 0),
            SeekFrom::Current(step) => (self.at, step),
            SeekFrom::End(step) => (self.source.size(), step),
        };
        self.at = origin.checked_add_signed(step).ok_or(ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
