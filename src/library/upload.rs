//! Takes in an upload's files as they arrive, hashing each on its way to the blob store.

use std::{collections::BTreeSet, io::Read};

use tokio::runtime::Handle;
use uuid::Uuid;

use crate::{
    checkpoint::{
        archive::{Links, Metered, clean_path},
        model_folder, worth_keeping,
    },
    datasets::{DatasetKind, Sae},
    domain::{FileEntry, Manifest, Name, Result, ensure, fail},
    store::{DatasetRow, Draft, NewDataset, Project, StoredFile, UploadFiles, UploadRow},
};

const MAX_FILES: usize = 10_000;

/// Its methods block. Dropping it deletes what it stored and did not finish with.
pub struct Intake {
    project: Project,
    id: Uuid,
    worth_keeping: fn(&str) -> bool,
    runtime: Handle,
    max_bytes: u64,
    bytes: u64,
    paths: BTreeSet<String>,
    kept: Vec<StoredFile>,
    draft: Draft,
}

impl Intake {
    pub fn new(project: Project, id: Uuid, worth_keeping: fn(&str) -> bool, max_bytes: u64, runtime: Handle) -> Self {
        Self {
            draft: project.draft(&runtime),
            project,
            id,
            worth_keeping,
            runtime,
            max_bytes,
            bytes: 0,
            paths: BTreeSet::new(),
            kept: Vec::new(),
        }
    }

    /// Only files that a job could read are stored.
    pub fn add(&mut self, path: &str, content: &mut dyn Read) -> Result<()> {
        let name = clean_path(path)?;
        ensure!(self.paths.insert(name.clone()), BadUpload, "the upload holds two files named {name}");
        ensure!(
            self.paths.len() <= MAX_FILES,
            TooLarge,
            "the upload holds over {MAX_FILES} files; send only the model's folder"
        );
        let mut content = Metered(content, |count| {
            self.bytes += count;
            ensure!(
                self.bytes <= self.max_bytes,
                TooLarge,
                "the upload is over the limit of {} MiB",
                self.max_bytes >> 20
            );
            Ok(())
        });
        if (self.worth_keeping)(&name) {
            let (blob, size, sha256) = self.draft.put_stream(&mut content, &self.runtime)?;
            self.kept.push(StoredFile { entry: FileEntry { name, size, sha256 }, blob });
        } else {
            std::io::copy(&mut content, &mut std::io::sink())?;
        }
        Ok(())
    }

    /// Gives stored files the names of the links that lead to them.
    pub fn link(&mut self, links: Links) -> Result<()> {
        for (name, target) in links.into_iter().filter(|(name, _)| (self.worth_keeping)(name)) {
            let Some(mut file) = self.kept.iter().find(|file| file.entry.name == target).cloned() else {
                fail!(
                    BadUpload,
                    "{name} is a link to {target}, which was not sent; pack what it points to, as `tar ch` does"
                )
            };
            ensure!(self.paths.insert(name.clone()), BadUpload, "the upload holds two files named {name}");
            file.entry.name = name;
            self.kept.push(file);
        }
        Ok(())
    }

    /// Records the files of the model's own folder, and deletes any others.
    pub fn finish_model(mut self) -> Result<UploadRow> {
        ensure!(!self.paths.is_empty(), BadUpload, "the upload holds no files");
        let folder = model_folder(self.paths.iter().map(String::as_str))?;
        let in_folder = |path: &str| path.strip_prefix(folder).filter(|name| !name.contains('/')).map(String::from);
        let mut files = UploadFiles::default();
        for file in std::mem::take(&mut self.kept) {
            files.kept.extend(
                in_folder(&file.entry.name)
                    .map(|name| StoredFile { entry: FileEntry { name, ..file.entry }, blob: file.blob }),
            );
        }
        files.passed_over =
            self.paths.iter().filter(|path| !worth_keeping(path)).filter_map(|path| in_folder(path)).collect();
        self.runtime.block_on(self.project.keep_upload(self.id, &files, &self.draft))
    }

    /// Records the files as an autoencoder, once they have been read as one.
    pub fn finish_sae(self, name: Option<&Name>) -> Result<DatasetRow> {
        Sae::choose(self.kept.iter().map(|file| file.entry.name.clone()).collect())?;
        let (paths, _held) = self.runtime.block_on(self.project.blobs.local_files(&self.kept))?;
        let sae = Sae::read(&paths)?;
        let digest = Manifest::new(self.kept.iter().map(|file| file.entry.clone()).collect()).digest();
        let set = NewDataset {
            id: self.id,
            kind: DatasetKind::Sae.to_string(),
            name,
            digest,
            summary: sae.summary(),
            content: serde_json::to_string(&self.kept)?,
            files: Some((&self.draft, &self.kept)),
        };
        self.runtime.block_on(self.project.keep_dataset(set))
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.runtime.block_on(self.draft.close());
    }
}
