//! From a set's name to its content.

use std::path::Path;

use super::{DatasetRecord, Session};
use crate::{
    datasets::{BUILTIN, Dataset, MAX_BYTES, NamedFile},
    domain::{Code, Result, ensure},
};

impl Session {
    /// A stored set by id or name, or with no database a file or folder. By default the built-in one.
    pub fn dataset<D: Dataset>(&self, name: Option<&str>) -> Result<D> {
        let name = name.unwrap_or(BUILTIN);
        let set = match name {
            BUILTIN => D::builtin()?,
            path if !self.has_store() => {
                read_files(Path::new(path)).and_then(|files| D::parse(&files)).map_err(|error| error.about(path))?
            }
            name => self.stored_dataset(name)?,
        };
        let record = DatasetRecord { kind: D::KIND, name: name.into(), digest: set.digest()? };
        self.notes().datasets.push(record);
        Ok(set)
    }

    fn stored_dataset<D: Dataset>(&self, name: &str) -> Result<D> {
        let (kind, pin) = (D::KIND.to_string(), format!("{}:{name}", D::KIND));
        let missing =
            || Code::NotFound.because(format!("there is no {} named {name:?}; upload it first", D::KIND.noun()));
        let key = self.pinned(&pin).map_or_else(
            || name.parse::<crate::domain::Name>().map(|name| name.to_string()).map_err(|_| missing()),
            Ok,
        )?;
        let id = self.stored(async |project| project.dataset(&kind, &key).await)?.ok_or_else(missing)?.id;
        self.pin(&pin, id.to_string())?;
        self.hold(id)?;
        Ok(serde_json::from_str(&self.stored(async |project| project.dataset_content(id).await)?.ok_or_else(missing)?)?)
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
    let read = |path: &std::path::PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(NamedFile { name, bytes: std::fs::read(path).map_err(unreadable)? })
    };
    paths.iter().map(read).collect()
}
