//! Models on the server's disk, read in place and only under the model roots.

use std::path::{Component, Path, PathBuf};

use super::{Listing, ModelFiles, container::Container, select, selection::gguf_parts};
use crate::domain::{Code, Error, Result, fail};

/// The folders that `file:` models may be read from.
#[derive(Clone, Debug, Default)]
pub struct Roots(Vec<PathBuf>);

impl Roots {
    pub fn new(folders: &[PathBuf]) -> Result<Self> {
        let resolve = |folder: &PathBuf| {
            folder.canonicalize().map_err(|error| {
                Code::InvalidSettings.because(format!("the model root {} cannot be used: {error}", folder.display()))
            })
        };
        folders.iter().map(resolve).collect::<Result<_>>().map(Self)
    }

    fn hold(&self, real: &Path) -> bool {
        self.0.iter().any(|root| real.starts_with(root))
    }

    fn outside(path: &Path) -> Error {
        Code::PathNotAllowed.because(format!(
            "{} is outside the model roots; upload the model, or start the server with --model-root",
            path.display()
        ))
    }

    /// The real folder that a `file:` path means, or a GGUF file in one. A relative path is tried under each root.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let mut found = self.0.iter().filter_map(|root| Some((root.join(path).canonicalize().ok()?, root.join(path))));
        if let Some((real, typed)) = found.find(|(real, _)| self.hold(real)) {
            if real.is_dir() {
                return Ok(snapshot_of(&real).filter(|snapshot| self.hold(snapshot)).unwrap_or(real));
            }
            // The name is kept, since a link in a Hub cache leads to a file named by its hash.
            let folder =
                typed.parent().and_then(|folder| folder.canonicalize().ok()).filter(|folder| self.hold(folder));
            let name = typed
                .file_name()
                .and_then(|name| name.to_str())
                .filter(|name| Container::of(name) == Some(Container::Gguf));
            let Some((folder, name)) = folder.zip(name) else {
                fail!(
                    MissingFile,
                    "{} is a file; name the folder that holds config.json and the weights",
                    path.display()
                )
            };
            return Ok(folder.join(name));
        }
        // What exists outside the roots is none of the caller's business, so only a path whose
        // nearest real ancestor is inside them is called missing.
        let inside = |root: &PathBuf| {
            root.join(path)
                .ancestors()
                .find_map(|ancestor| ancestor.canonicalize().ok())
                .is_some_and(|real| self.hold(&real))
        };
        if !self.0.is_empty()
            && self.0.iter().all(inside)
            && !path.components().any(|part| part == Component::ParentDir)
        {
            fail!(ModelNotFound, "there is no folder {}", path.display());
        }
        Err(Self::outside(path))
    }

    pub fn open(&self, path: &Path) -> Result<ModelFiles> {
        self.open_among(path, &|_| true)
    }

    /// The model that those of the files make whose names `wanted` accepts.
    pub fn open_among(&self, path: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<ModelFiles> {
        let (folder, mut listing) = list_model(&self.resolve(path)?)?;
        listing.retain(|name| wanted(name));
        select(&listing, |name| self.file(&folder, name))
    }

    /// The real path of a file in a folder, unless a link leads out of the roots.
    pub fn file(&self, folder: &Path, name: &str) -> Result<PathBuf> {
        let link = folder.join(name);
        let real = link
            .canonicalize()
            .map_err(|error| Code::MissingFile.because(format!("{name} cannot be read: {error}")))?;
        if self.hold(&real) { Ok(real) } else { Err(Self::outside(&link).about(format!("{name} is a link"))) }
    }
}

/// For a model's folder in a Hub cache, the snapshot of its main branch.
pub fn snapshot_of(folder: &Path) -> Option<PathBuf> {
    let note = folder.join("refs/main");
    let is_small = note.symlink_metadata().is_ok_and(|about| about.is_file() && about.len() <= 64);
    let commit = std::fs::read_to_string(is_small.then_some(note)?).ok()?;
    folder.join("snapshots").join(commit.trim()).canonicalize().ok().filter(|snapshot| snapshot.starts_with(folder))
}

/// The folder of a model and the names that may belong to it: all, or for a GGUF file its own parts.
pub fn list_model(path: &Path) -> Result<(PathBuf, Listing)> {
    match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
        (Some(folder), Some(name)) if path.is_file() => Ok((folder.into(), gguf_parts(&list(folder)?, name))),
        _ => Ok((path.into(), list(path)?)),
    }
}

/// The files in a folder and in the folders directly under it, as relative paths.
pub fn list_deep(folder: &Path) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for name in list(folder)? {
        match folder.join(&name).symlink_metadata()?.is_dir() {
            true => paths.extend(list(&folder.join(&name))?.iter().map(|inner| format!("{name}/{inner}"))),
            false => paths.push(name),
        }
    }
    paths.retain(|path| folder.join(path).is_file());
    Ok(paths)
}

/// The names in a folder.
pub fn list(folder: &Path) -> Result<Listing> {
    let unreadable = |error| Code::ModelNotFound.because(format!("{} cannot be listed: {error}", folder.display()));
    let names =
        folder.read_dir().map_err(unreadable)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| !name.contains(char::is_control)).collect())
}
