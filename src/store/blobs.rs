//! Large files, in an object store. A blob is always written before the row that names it.

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::{ObjectStore, ObjectStoreExt, WriteMultipart, local::LocalFileSystem, path::Path as Key};
use sha2::{Digest as _, Sha256};
use tokio::runtime::Handle;

use crate::domain::{Code, Digest, Error, Result};

/// A stream holds at most this many parts of this size in memory.
const PARTS_IN_FLIGHT: usize = 3;
const PART_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Blobs(Arc<LocalFileSystem>);

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        match causes
            .find_map(|cause| cause.downcast_ref::<std::io::Error>())
            .map(|cause| Self::from(std::io::Error::from(cause.kind())))
        {
            Some(full) if full.code == Code::StorageFull => full,
            _ => Self::internal(format!("blob storage failed: {error}")),
        }
    }
}

impl Blobs {
    pub(super) fn local(folder: &Path) -> Result<Self> {
        std::fs::create_dir_all(folder)?;
        Ok(Self(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_automatic_cleanup(true).with_fsync(true))))
    }

    pub async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.0.put(&Key::from(key), bytes.into()).await?;
        Ok(())
    }

    /// Streams `content` into a blob, and gives its size and hash. It blocks, and hashes as it goes.
    pub fn put_stream(&self, key: &str, content: &mut dyn Read, runtime: &Handle) -> Result<(u64, Digest)> {
        let _inside = runtime.enter();
        let mut writer =
            WriteMultipart::new_with_chunk_size(runtime.block_on(self.0.put_multipart(&Key::from(key)))?, PART_BYTES);
        let (mut hasher, mut size, mut buffer) = (Sha256::new(), 0, vec![0; 256 << 10]);
        let mut copy = || -> Result<()> {
            loop {
                let count = content.read(&mut buffer)?;
                if count == 0 {
                    return Ok(());
                }
                hasher.update(&buffer[..count]);
                size += count as u64;
                runtime.block_on(writer.wait_for_capacity(PARTS_IN_FLIGHT))?;
                writer.write(&buffer[..count]);
            }
        };
        if let Err(error) = copy() {
            runtime.block_on(writer.abort()).ok();
            return Err(error);
        }
        runtime.block_on(writer.finish())?;
        Ok((size, hasher.into()))
    }

    /// A blob as a file on this machine.
    pub fn local_path(&self, key: &str) -> Result<PathBuf> {
        Ok(self.0.path_to_filesystem(&Key::from(key))?)
    }

    /// Stored files as files on this machine, by name.
    pub fn local_files(&self, files: &[super::StoredFile]) -> Result<Vec<(String, PathBuf)>> {
        files.iter().map(|file| Ok((file.entry.name.clone(), self.local_path(&file.blob)?))).collect()
    }

    /// Deletes the idle folders under a prefix that are not `wanted`. It looks at the files themselves,
    /// since the store does not list those that were never finished.
    pub(super) fn sweep(&self, prefix: &str, idle: std::time::Duration, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let is_idle = |entry: &std::fs::DirEntry| {
            entry
                .metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age >= idle))
        };
        for folder in self.local_path(prefix)?.read_dir().into_iter().flatten().flatten() {
            if !wanted(&folder.file_name().to_string_lossy())
                && is_idle(&folder)
                && folder.path().read_dir()?.flatten().all(|file| is_idle(&file))
            {
                std::fs::remove_dir_all(folder.path())?;
            }
        }
        Ok(())
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        Ok(self.0.delete(&Key::from(key)).await?)
    }

    pub async fn delete_under(&self, prefix: &str) -> Result<()> {
        let keys: Vec<_> = self.0.list(Some(&Key::from(prefix))).map_ok(|blob| blob.location).collect().await;
        self.0.delete_stream(futures::stream::iter(keys).boxed()).try_for_each(|_| async { Ok(()) }).await?;
        Ok(())
    }
}
