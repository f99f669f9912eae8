//! From a model's name to its checked content.

use std::sync::Arc;

use rayon::prelude::*;

use super::{ModelRecord, Session};
use crate::{
    checkpoint::{Checkpoint, Listing, ModelFiles, SourceFile, select},
    domain::{Code, Digest, Error, FileEntry, HubRepo, Location, Manifest, ModelName, Progress, Result, ensure, fail},
    store::{Content, UploadFiles},
};

/// A model whose identity is known and whose weights are all finite.
#[derive(Clone)]
pub struct Opened {
    pub name: ModelName,
    pub digest: Digest,
    pub manifest: Manifest,
    pub checkpoint: Arc<Checkpoint>,
    /// Whether it was found by its digest, rather than at a source.
    pub(super) by_content: bool,
}

/// What a model is opened as. A base may not need a base of its own, so adapters cannot form a loop.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Whole,
    Base,
}

impl Session {
    /// Checks what can be checked of a name without reading the model, and fixes what it stands for.
    pub fn admit(&self, name: &ModelName) -> Result<()> {
        match self.target(name)? {
            ModelName::File(path) if self.library.runs_jobs => {
                self.pin(&name.to_string(), ModelName::File(self.roots().resolve(&path)?).to_string())
            }
            ModelName::Upload(id) => self.upload_files(id).and_then(|_| self.hold(name)),
            ModelName::Content(digest) => self.content(digest).and_then(|_| self.hold(digest)),
            _ => Ok(()),
        }
    }

    /// The names of the library's references, each fixed to its present content.
    pub fn references(&self) -> Result<Vec<ModelName>> {
        let references = self.remembered(async |project| project.references().await)?;
        let fix = |(name, digest): (ModelName, Digest)| {
            self.pin(&format!("reference:{name}"), digest.to_string())?;
            self.hold(digest).map(|()| name)
        };
        references.into_iter().map(fix).collect()
    }

    /// The content that a reference stands for, if that is known without reading it. A library's
    /// reference may be named by its source, and as a suspect that name means what is there now.
    pub(super) fn reference_digest(&self, name: &ModelName) -> Result<Option<Digest>> {
        let target =
            self.pinned(&format!("reference:{name}")).map_or_else(|| self.target(name), |digest| digest.parse())?;
        Ok(if let ModelName::Content(digest) = target { Some(digest) } else { None })
    }

    pub(super) fn open_reference(&self, name: &ModelName, progress: &Progress) -> Result<Opened> {
        let Some(digest) = self.reference_digest(name)? else { return self.open(name, progress) };
        self.open_content(name, digest, Part::Whole, &progress.named(format!("reading {name}")))
            .map_err(|error| error.about(name))
    }

    /// What a name stands for in this job. A registered name becomes a digest.
    pub fn target(&self, name: &ModelName) -> Result<ModelName> {
        let text = name.to_string();
        if let Some(pinned) = self.pinned(&text) {
            return pinned.parse();
        }
        if !matches!(name, ModelName::Registered(_)) {
            return Ok(name.clone());
        }
        let Some(model) = self.stored(async |project| project.model(&text).await)? else {
            fail!(
                ModelNotFound,
                "no model is registered as {text:?}; a Hub model is written hf:OWNER/NAME and a folder file:PATH"
            )
        };
        self.pin(&text, model.digest.to_string())?;
        Ok(ModelName::Content(model.digest))
    }

    fn content(&self, digest: Digest) -> Result<Content> {
        let content = self.stored(async |project| project.content(digest).await)?;
        content.ok_or_else(|| Code::ModelNotFound.because(format!("no model with the digest {digest} is known")))
    }

    fn upload_files(&self, id: uuid::Uuid) -> Result<UploadFiles> {
        let upload = self.stored(async |project| project.upload(id).await)?;
        upload
            .map(|upload| upload.files.0)
            .ok_or_else(|| Code::ModelNotFound.because(format!("there is no upload {id}")))
    }

    pub fn open(&self, name: &ModelName, progress: &Progress) -> Result<Opened> {
        let about = |error: Error| if error.stops_the_job() { error } else { error.about(name) };
        let asked = self.target(name).map_err(about)?;
        let opened = self.open_as(name, Part::Whole, &progress.named(format!("reading {name}"))).map_err(about)?;
        self.note_name(asked, &opened);
        Ok(opened)
    }

    pub(super) fn open_as(&self, name: &ModelName, part: Part, progress: &Progress) -> Result<Opened> {
        progress.check()?;
        let location = match self.target(name)? {
            ModelName::Content(digest) => return self.open_content(name, digest, part, progress),
            ModelName::Hub { .. } => {
                self.pin_commit(name, progress).map(|(repo, commit)| Location::Hub { repo, commit })?
            }
            ModelName::File(path) => Location::Folder(self.roots().resolve(&path)?),
            ModelName::Upload(id) => Location::Upload(id),
            ModelName::Registered(other) => fail!(Internal, "{other} was pinned to a name"),
        };
        self.open_at(name, &location, None, part, progress)
    }

    /// The commit that a Hub name stands for, in this attempt and any later one.
    pub(super) fn pin_commit(&self, name: &ModelName, progress: &Progress) -> Result<(HubRepo, String)> {
        let ModelName::Hub { repo, revision } = self.target(name)? else { fail!(Internal, "{name} is not a Hub name") };
        let (commit, dates) = self.hub(&repo)?.pin(&repo, revision.as_deref(), progress)?;
        self.notes().dates.entry(name.clone()).or_insert(dates);
        self.pin(&name.to_string(), ModelName::Hub { repo: repo.clone(), revision: Some(commit.clone()) }.to_string())?;
        Ok((repo, commit))
    }

    /// Tries each known copy, since a folder may have been moved or changed.
    fn open_content(&self, name: &ModelName, digest: Digest, part: Part, progress: &Progress) -> Result<Opened> {
        let mut failure = Code::ModelNotFound
            .because("no copy of its files is here, at most a fingerprint; register it from its files");
        let content = self.content(digest)?;
        for location in &content.copies {
            match self.open_at(name, location, Some(&content.manifest), part, progress) {
                Err(error) if !error.stops_the_job() => failure = error,
                outcome => return outcome,
            }
        }
        Err(failure)
    }

    fn open_at(
        &self,
        name: &ModelName,
        location: &Location,
        expected: Option<&Manifest>,
        part: Part,
        progress: &Progress,
    ) -> Result<Opened> {
        let (mut files, mut hashes) = self.files_at(location, expected, &progress.span(0.0, 0.5))?;
        if let Some(wanted) = files.wanted_base()? {
            ensure!(
                part == Part::Whole,
                UnsupportedFormat,
                "it is itself an adapter; merge it into its own base first"
            );
            let base = self.open_base(wanted, location, expected.and_then(Manifest::base), &progress.span(0.5, 0.7))?;
            files = files.over(base.checkpoint.files())?;
            hashes.push(FileEntry::base(base.digest));
        }
        let checkpoint = Checkpoint::open(files)?;
        let progress = progress.span(0.7, 1.0);
        let files = checkpoint.files().iter().collect::<Vec<_>>();
        let mut unhashed = Vec::new();
        for file in files.iter().filter(|file| hashes.iter().all(|entry| entry.name != file.name)).collect::<Vec<_>>() {
            match self.known_hash(file)? {
                Some(sha256) => hashes.push(FileEntry { name: file.name.clone(), size: file.size(), sha256 }),
                None => unhashed.push(file),
            }
        }
        // One file's hash cannot be spread over cores, so the others check the weights meanwhile.
        let hash = |file: &SourceFile| {
            file.hash(&if file.size() * files.len() as u64 >= checkpoint.bytes() {
                progress.clone()
            } else {
                progress.span(0.0, 0.0)
            })
        };
        let (hashed, checked) = rayon::join(
            || unhashed.par_iter().map(|file| hash(file)).collect::<Result<Vec<_>>>(),
            || {
                (!unhashed.is_empty())
                    .then(|| checkpoint.check_finite(&progress).inspect(|()| self.read_words(&checkpoint)))
            },
        );
        for (file, sha256) in unhashed.iter().zip(hashed?) {
            if let Some(stamp) = stamp(file) {
                self.remembered(async |project| project.keep_file_hash(&stamp, sha256).await)?;
            }
            hashes.push(FileEntry { name: file.name.clone(), size: file.size(), sha256 });
        }
        let manifest = Manifest::new(hashes);
        let (digest, outline) = (manifest.digest(), checkpoint.outline());
        ensure!(
            expected.is_none_or(|expected| *expected == manifest),
            ModelChanged,
            "its files have changed since it was registered; register it again"
        );
        self.hold(digest)?;
        let known = self.remembered(async |project| project.content(digest).await)?;
        match checked {
            Some(checked) => checked?,
            None if known.is_some() => {}
            None => checkpoint.check_finite(&progress)?,
        }
        checkpoint.files().check_unchanged()?;
        if known.is_none_or(|known| !known.copies.contains(location)) {
            self.remembered(async |project| {
                project.keep_content(&manifest, serde_json::to_string(&outline)?, Some(location)).await
            })?;
        }
        let commit = if let Location::Hub { commit, .. } = location { Some(commit.clone()) } else { None };
        self.record(ModelRecord { model: name.clone(), digest, commit, outline });
        Ok(Opened {
            name: name.clone(),
            digest,
            manifest,
            checkpoint: Arc::new(checkpoint),
            by_content: expected.is_some(),
        })
    }

    /// The files at a location, with the hashes that came with them. A known content is made of the
    /// files in its manifest, whatever has been put beside them since.
    fn files_at(
        &self,
        location: &Location,
        expected: Option<&Manifest>,
        progress: &Progress,
    ) -> Result<(ModelFiles, Vec<FileEntry>)> {
        let wanted = |name: &str| expected.is_none_or(|manifest| manifest.has(name));
        match location {
            Location::Folder(path) => Ok((self.roots().open_among(path, &wanted)?, Vec::new())),
            Location::Hub { repo, commit } => {
                // A content already known needs no word from the Hub while the cache holds all its files.
                let complete = |files: &ModelFiles| {
                    expected
                        .is_some_and(|known| files.iter().count() + known.base().iter().count() == known.files().len())
                };
                let hub = self.hub(repo)?;
                let cached = hub.open_cached(repo, commit, &wanted).ok().filter(complete);
                Ok((cached.map_or_else(|| hub.open(repo, commit, &wanted, progress), Ok)?, Vec::new()))
            }
            Location::Upload(id) => {
                let UploadFiles { kept, passed_over } = self.upload_files(*id)?;
                let listing: Listing = kept
                    .iter()
                    .map(|file| file.entry.name.clone())
                    .chain(passed_over)
                    .filter(|name| wanted(name))
                    .collect();
                let files = select(&listing, |name| {
                    let Some(file) = kept.iter().find(|file| file.entry.name == name) else {
                        fail!(MissingFile, "{name} was not kept; upload the model again")
                    };
                    progress.check()?;
                    self.stored(async |project| project.blobs.local(&file.blob, Some(file.entry.sha256)).await)
                        .map(|local| self.keep_local(local))
                })?;
                let hashes = kept.into_iter().map(|file| file.entry).filter(|entry| files.has(&entry.name)).collect();
                Ok((files, hashes))
            }
        }
    }

    /// Reads ahead what the job will need of the tokenizer.
    fn read_words(&self, checkpoint: &Checkpoint) {
        let matching = self.notes().matching;
        if matching { drop(checkpoint.vocabulary()) } else { drop(checkpoint.tokenizer()) }
    }

    fn known_hash(&self, file: &SourceFile) -> Result<Option<Digest>> {
        stamp(file).map_or(Ok(None), |stamp| self.remembered(async |project| project.file_hash(&stamp).await))
    }
}

/// Inodes mean something only on their own machine, and the database may serve several.
fn stamp(file: &SourceFile) -> Option<String> {
    Some(format!("{} {}", sysinfo::System::host_name()?, file.cache_key()?))
}
