//! Models on the server's disk, read in place and only under the model roots.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use super::{ModelFiles, select};
use crate::domain::{Code, Error, Result, ensure, fail};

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

    /// The real folder that a `file:` path means. A relative path is tried under each root.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let mut found = self.0.iter().filter_map(|root| root.join(path).canonicalize().ok());
        if let Some(real) = found.find(|real| self.hold(real)) {
            ensure!(
                real.is_dir(),
                MissingFile,
                "{} is a file; name the folder that holds config.json and the weights",
                path.display()
            );
            return Ok(real);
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
        let folder = self.resolve(path)?;
        select(&list(&folder)?, |name| self.file(&folder, name))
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
pub fn list(folder: &Path) -> Result<BTreeSet<String>> {
    let unreadable = |error| Code::ModelNotFound.because(format!("{} cannot be listed: {error}", folder.display()));
    let names =
        folder.read_dir().map_err(unreadable)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| !name.contains(char::is_control)).collect())
}
