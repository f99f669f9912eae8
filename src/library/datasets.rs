//! From a set's name to its content.

use std::path::{Path, PathBuf};

use super::{DatasetRecord, Session};
use crate::{
    checkpoint::{SourceFile, archive::clean_path, folder},
    datasets::{BUILTIN, Dataset, DatasetKind, MAX_BYTES, NamedFile, Sae},
    domain::{Code, Digest, FileEntry, Manifest, ModelName, Name, Progress, Result, ensure},
    store::StoredFile,
};

/// Where an autoencoder is.
enum SaeSource {
    Stored(Digest, Vec<StoredFile>),
    Folder(PathBuf),
    /// A repository, and a folder in it.
    Hub(ModelName, String),
}

impl Session {
    /// A stored set by id or name, or with no database a file or folder. By default the built-in one.
    pub fn dataset<D: Dataset>(&self, name: Option<&str>) -> Result<D> {
        let name = name.unwrap_or(BUILTIN);
        let set = match name {
            BUILTIN => D::builtin()?,
            path if !self.has_store() => {
                read_files(Path::new(path)).and_then(|files| D::parse(&files)).map_err(|error| error.about(path))?
            }
            name => serde_json::from_str(&self.stored_dataset(D::KIND, name)?.1)?,
        };
        self.record_dataset(D::KIND, name, set.digest()?);
        Ok(set)
    }

    fn record_dataset(&self, kind: DatasetKind, name: &str, digest: Digest) {
        let mut notes = self.notes();
        if !notes.datasets.iter().any(|noted| (noted.kind, noted.digest) == (kind, digest)) {
            notes.datasets.push(DatasetRecord { kind, name: name.into(), digest });
        }
    }

    /// Its digest and content.
    fn stored_dataset(&self, kind: DatasetKind, name: &str) -> Result<(Digest, String)> {
        let pin = format!("{kind}:{name}");
        let missing = || Code::NotFound.because(format!("there is no {} named {name:?}; upload it first", kind.noun()));
        let key = self
            .pinned(&pin)
            .map_or_else(|| name.parse::<Name>().map(|name| name.to_string()).map_err(|_| missing()), Ok)?;
        let row = self.stored(async |project| project.dataset(&kind.to_string(), &key).await)?.ok_or_else(missing)?;
        self.pin(&pin, row.id.to_string())?;
        self.hold(row.id)?;
        Ok((row.digest, self.stored(async |project| project.dataset_content(row.id).await)?.ok_or_else(missing)?))
    }

    fn sae_source(&self, name: &str) -> Result<SaeSource> {
        if let Some(place) = name.strip_prefix("hf:") {
            let (path, revision) =
                place.split_once('@').map_or((place, String::new()), |(path, revision)| (path, format!("@{revision}")));
            let (repo, folder) = path.split_at(path.match_indices('/').nth(1).map_or(path.len(), |(at, _)| at));
            return Ok(SaeSource::Hub(format!("hf:{repo}{revision}").parse()?, clean_path(folder)?));
        }
        if let Some(path) = name.strip_prefix("file:").or((!self.has_store()).then_some(name)) {
            return Ok(SaeSource::Folder(path.into()));
        }
        let (digest, files) = self.stored_dataset(DatasetKind::Sae, name)?;
        Ok(SaeSource::Stored(digest, serde_json::from_str(&files)?))
    }

    pub fn admit_sae(&self, name: &str) -> Result<()> {
        if let SaeSource::Folder(path) = self.sae_source(name)? { self.admit(&ModelName::File(path)) } else { Ok(()) }
    }

    /// A stored autoencoder by id or name, or `hf:OWNER/NAME/FOLDER[@REVISION]`, or `file:FOLDER`.
    pub fn sae(&self, name: &str, progress: &Progress) -> Result<Sae> {
        let (files, digest) = match self.sae_source(name)? {
            SaeSource::Stored(digest, files) => {
                let (paths, held) = self.stored(async |project| project.blobs.local_files(&files).await)?;
                self.notes().locals.extend(held);
                (paths, Some(digest))
            }
            SaeSource::Folder(path) => {
                let (roots, folder) = (self.roots(), self.roots().resolve(&path)?);
                // The folder's own name may say which layer it is for.
                let open = |file: String| Ok((format!("{}/{file}", path.display()), roots.file(&folder, &file)?));
                (Sae::choose(folder::list_deep(&folder)?)?.into_iter().map(open).collect::<Result<_>>()?, None)
            }
            SaeSource::Hub(repo, folder) => {
                let (repo, commit) = self.pin_commit(&repo, progress)?;
                let files = self.hub(&repo)?.open_folder(&repo, &commit, &folder, Sae::choose, progress)?;
                (files.into_iter().map(|(path, file)| (format!("{repo}/{path}"), file)).collect(), None)
            }
        };
        let entry = |(path, file): &(String, PathBuf)| {
            let file = SourceFile::open(path.rsplit('/').next().unwrap_or(path), file)?;
            Ok(FileEntry { size: file.size(), sha256: file.hash(&progress.span(1.0, 1.0))?, name: file.name })
        };
        let digest = digest.map_or_else(
            || files.iter().map(entry).collect::<Result<_>>().map(|files| Manifest::new(files).digest()),
            Ok,
        )?;
        self.record_dataset(DatasetKind::Sae, name, digest);
        Sae::read(&files).map_err(|error| error.about(name))
    }
}

fn read_files(path: &Path) -> Result<Vec<NamedFile>> {
    let unreadable = |error: std::io::Error| Code::NotFound.because(format!("it cannot be read: {error}"));
    let mut paths = vec![path.to_owned()];
    if path.is_dir() {
        paths = path
            .read_dir()
            .map_err(unreadable)?
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.is_file())
            .collect();
    }
    let size: u64 = paths.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum();
    ensure!(size <= MAX_BYTES as u64, TooLarge, "it is over the limit of {} MiB", MAX_BYTES >> 20);
    let read = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(NamedFile { name, bytes: std::fs::read(path).map_err(unreadable)? })
    };
    paths.iter().map(read).collect()
}
