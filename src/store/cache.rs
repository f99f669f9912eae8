//! This process's copies of what lives elsewhere, within a size limit. The least recently used goes first.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use itertools::Itertools;
use tempfile::NamedTempFile;
use tokio::sync::{Mutex as Turn, MutexGuard as TurnGuard};

use crate::domain::Result;

/// Starts the name of a file that is still being downloaded.
const PARTIAL: &str = ".partial";

/// When each key was last asked for. Its turn is shared by all who hold it, so it also counts them.
type Uses = HashMap<String, (SystemTime, Arc<Turn<()>>)>;

pub struct Cache {
    root: PathBuf,
    limit: u64,
    used: Mutex<Uses>,
}

/// A file or folder on this machine. The cache leaves it alone for as long as this is kept.
#[derive(Clone)]
pub struct Local {
    pub path: PathBuf,
    turn: Arc<Turn<()>>,
}

impl Local {
    pub(super) fn in_place(path: PathBuf) -> Self {
        Self { path, turn: Arc::default() }
    }

    /// So that two jobs which need one file download it once.
    pub(super) async fn filling(&self) -> TurnGuard<'_, ()> {
        self.turn.lock().await
    }
}

fn size(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(folder) if folder.is_dir() => {
            path.read_dir().into_iter().flatten().flatten().map(|entry| size(&entry.path())).sum()
        }
        other => other.map_or(0, |file| file.len()),
    }
}

impl Cache {
    pub(super) fn new(root: PathBuf, limit: u64) -> Self {
        Self { root, limit, used: Mutex::default() }
    }

    fn used(&self) -> MutexGuard<'_, Uses> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn path(&self, key: &str) -> PathBuf {
        self.root.join(key.replace('/', "+"))
    }

    fn names(&self) -> impl Iterator<Item = String> {
        self.root.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// Deletes the downloads that a killed process left unfinished. Only the folder's owner may, and only at its start.
    pub fn clear_partials(&self) {
        self.names().filter(|name| name.starts_with(PARTIAL)).for_each(|name| _ = self.remove(&name));
    }

    pub(super) fn keys(&self) -> Vec<String> {
        self.names().filter(|name| !name.starts_with(PARTIAL)).map(|name| name.replace('+', "/")).collect()
    }

    pub fn contains(&self, path: &Path) -> bool {
        path.starts_with(&self.root) && path.exists()
    }

    /// The place of a key, which starts with its project's id and has no `+`. Nothing need be there yet.
    pub fn hold(&self, key: &str) -> Result<Local> {
        std::fs::create_dir_all(&self.root)?;
        let mut used = self.used();
        let (time, turn) = used.entry(key.into()).or_insert_with(|| (SystemTime::now(), Arc::default()));
        *time = SystemTime::now();
        Ok(Local { path: self.path(key), turn: turn.clone() })
    }

    pub(super) fn partial(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::with_prefix_in(PARTIAL, &self.root)?)
    }

    /// Unless somebody holds it. Says whether it is gone.
    pub(super) fn remove(&self, key: &str) -> bool {
        let (mut used, path) = (self.used(), self.path(key));
        if used.get(key).is_some_and(|(_, turn)| Arc::strong_count(turn) > 1) {
            return false;
        }
        used.remove(key);
        std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).is_ok()
    }

    /// Evicts until this many more bytes fit, or all that is left is in use. It blocks.
    pub fn make_room(&self, bytes: u64) {
        let measure = |key: String| {
            let (asked, path) = (self.used().get(&key).map(|(time, _)| *time), self.path(&key));
            (asked.or_else(|| path.metadata().and_then(|file| file.modified()).ok()), size(&path), key)
        };
        let entries = self.keys().into_iter().map(measure).sorted().collect_vec();
        let mut total = bytes + entries.iter().map(|(_, size, _)| size).sum::<u64>();
        for (_, size, key) in entries {
            if total > self.limit && self.remove(&key) {
                total -= size;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_that_nobody_holds_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().into(), 35);
        let fill = |key: &str| cache.hold(key).inspect(|local| std::fs::write(&local.path, [0; 10]).unwrap()).unwrap();
        let held = fill("p/held");
        ["p/old", "p/new"].into_iter().for_each(|key| drop(fill(key)));
        cache.make_room(10);
        assert_eq!(cache.keys().into_iter().sorted().collect_vec(), ["p/held", "p/new"]);
        cache.make_room(1000);
        assert_eq!(cache.keys(), ["p/held"]);
        drop(held);
        cache.make_room(1000);
        assert!(cache.keys().is_empty());
    }
}
