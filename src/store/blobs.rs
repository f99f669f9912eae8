//! Large files, in a folder or in S3. `drafts.rs` keeps account of them.

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use object_store::{
    ClientConfigKey, GetResult, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    buffered::BufWriter,
    local::LocalFileSystem,
    path::Path as Key,
    prefix::PrefixStore,
};
use sha2::{Digest as _, Sha256};
use tokio::{io::AsyncWriteExt, runtime::Handle};

use super::{Cache, Local};
use crate::domain::{Code, Digest, Error, Result, ensure};

/// A stream holds at most this many parts of this size in memory. S3 takes 10,000 parts, so a file of 156 GiB.
const PARTS_IN_FLIGHT: usize = 3;
const PART_BYTES: usize = 16 << 20;
/// What is read, hashed and handed on at a time.
const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Blobs {
    store: Arc<dyn ObjectStore>,
    /// The same, if it is a folder, whose files are read in place.
    folder: Option<Arc<LocalFileSystem>>,
    pub cache: Arc<Cache>,
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let io = causes.find_map(|cause| cause.downcast_ref::<std::io::Error>());
        let full = io
            .map(|cause| Self::from(std::io::Error::from(cause.kind())))
            .filter(|ours| ours.code == Code::StorageFull);
        full.unwrap_or_else(|| {
            // The cause names the operator's hosts and buckets, so it goes only to the log.
            tracing::warn!(%error, "the storage failed");
            Code::Unavailable.because("the server's storage is not answering; try again shortly")
        })
    }
}

fn gone() -> Error {
    Code::MissingFile.because("a stored file is gone from the server's storage; upload it again")
}

impl Blobs {
    /// With no `url`, they are kept in the data folder. The cache is always there.
    pub fn open(url: Option<&str>, data_dir: &Path, cache_bytes: u64) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Code::InvalidSettings.because(format!("storage_url cannot be used: {cause}"))
        };
        let (url, cache) = (
            url.map(url::Url::parse).transpose().map_err(|error| invalid(&error))?,
            Arc::new(Cache::new(data_dir.join("cache"), cache_bytes)),
        );
        let folder = match &url {
            None => data_dir.join("blobs"),
            Some(url) if url.scheme() == "file" => url.to_file_path().map_err(|()| invalid(&"write file:///FOLDER"))?,
            Some(url) if url.scheme() == "s3" => {
                // Jobs and clients try again themselves. A download may take any time, so long as it moves.
                let retry =
                    RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(15), ..Default::default() };
                let limit = |key, time: &str| (AmazonS3ConfigKey::Client(key), time.to_owned());
                let limits = [limit(ClientConfigKey::Timeout, "1day"), limit(ClientConfigKey::ReadTimeout, "30s")];
                let builder = limits
                    .into_iter()
                    .fold(AmazonS3Builder::from_env(), |builder, (key, time)| builder.with_config(key, time));
                let bucket =
                    builder.with_url(url.as_str()).with_retry(retry).build().map_err(|error| invalid(&error))?;
                let prefix = Key::from_url_path(url.path()).map_err(|error| invalid(&error))?;
                return Ok(Self { store: Arc::new(PrefixStore::new(bucket, prefix)), folder: None, cache });
            }
            Some(_) => return Err(invalid(&"write s3://BUCKET/PREFIX or file:///FOLDER")),
        };
        std::fs::create_dir_all(&folder).map_err(|error| invalid(&error))?;
        let folder = Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_automatic_cleanup(true).with_fsync(true));
        Ok(Self { store: folder.clone(), folder: Some(folder), cache })
    }

    pub(super) async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.store.put(&Key::from(key), bytes.into()).await?;
        Ok(())
    }

    /// Streams `content` into a blob, and gives its size and hash. It blocks. Hashing is the slowest
    /// step, so it has a thread to itself.
    pub(super) fn put_stream(&self, key: &str, content: &mut dyn Read, runtime: &Handle) -> Result<(u64, Digest)> {
        // A file smaller than a part goes in one request, which can leave nothing behind.
        let mut writer = BufWriter::with_capacity(self.store.clone(), Key::from(key), PART_BYTES)
            .with_max_concurrency(PARTS_IN_FLIGHT);
        let (to_hash, pieces) = mpsc::sync_channel::<Bytes>(8);
        let hashing = std::thread::spawn(move || pieces.into_iter().fold(Sha256::new(), Sha256::chain_update));
        let mut copy = |to_hash: mpsc::SyncSender<Bytes>| -> Result<u64> {
            let mut size = 0;
            loop {
                let mut piece = vec![0; PIECE_BYTES];
                let count = std::io::copy(&mut content.take(PIECE_BYTES as u64), &mut piece.as_mut_slice())?;
                if count == 0 {
                    return Ok(size);
                }
                let piece = Bytes::from(piece).slice(..count as usize);
                to_hash.send(piece.clone()).map_err(Error::internal)?;
                runtime.block_on(writer.put(piece))?;
                size += count;
            }
        };
        match copy(to_hash) {
            Ok(size) => {
                let unwrap = |error: std::io::Error| {
                    error.downcast::<object_store::Error>().map_or_else(Error::from, Error::from)
                };
                runtime.block_on(writer.shutdown()).map_err(unwrap)?;
                Ok((size, hashing.join().map_err(|_| Error::internal("hashing failed"))?.into()))
            }
            Err(error) => {
                runtime.block_on(writer.abort()).ok();
                Err(error)
            }
        }
    }

    /// Only a read that finds nothing means that the blob is lost.
    async fn get(&self, key: &str) -> Result<GetResult> {
        self.store
            .get(&Key::from(key))
            .await
            .map_err(|error| if matches!(error, object_store::Error::NotFound { .. }) { gone() } else { error.into() })
    }

    pub async fn read(&self, key: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
        Ok(self.get(key).await?.into_stream().err_into().boxed())
    }

    /// A blob as a file on this machine. What comes from S3 is checked against its hash, if one is known.
    pub async fn local(&self, key: &str, sha256: Option<Digest>) -> Result<Local> {
        if let Some(folder) = &self.folder {
            let path = folder.path_to_filesystem(&Key::from(key))?;
            return if path.is_file() { Ok(Local::in_place(path)) } else { Err(gone()) };
        }
        let local = self.cache.hold(key)?;
        let filling = local.filling().await;
        if !local.path.is_file() {
            match self.download(key, sha256, &local.path, 0).await {
                // The disk may be smaller than the cache's limit.
                Err(error) if error.code == Code::StorageFull => {
                    self.download(key, sha256, &local.path, u64::MAX / 4).await?
                }
                outcome => outcome?,
            }
        }
        drop(filling);
        Ok(local)
    }

    /// It first evicts to make room for the blob, and for `spare` bytes more.
    async fn download(&self, key: &str, sha256: Option<Digest>, to: &Path, spare: u64) -> Result<()> {
        let found = self.get(key).await?;
        let (cache, size) = (self.cache.clone(), found.meta.size);
        tokio::task::spawn_blocking(move || cache.make_room(size + spare)).await.map_err(Error::internal)?;
        let (partial, mut hasher) = (self.cache.partial()?, Sha256::new());
        let (mut file, mut chunks) = (tokio::fs::File::from_std(partial.reopen()?), found.into_stream());
        while let Some(chunk) = chunks.try_next().await? {
            hasher.update(&chunk);
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        file.sync_data().await?;
        ensure!(
            sha256.is_none_or(|known| known == hasher.into()),
            BadCheckpoint,
            "a stored file is no longer what was uploaded; upload it again"
        );
        partial.persist(to).map(drop).map_err(|error| error.error.into())
    }

    /// Stored files as files on this machine, by name. They stay for as long as the second list is kept.
    pub async fn local_files(&self, files: &[super::StoredFile]) -> Result<(Vec<(String, PathBuf)>, Vec<Local>)> {
        let all =
            futures::future::try_join_all(files.iter().map(|file| self.local(&file.blob, Some(file.entry.sha256))))
                .await?;
        Ok((files.iter().zip(&all).map(|(file, local)| (file.entry.name.clone(), local.path.clone())).collect(), all))
    }

    /// One that is not there counts as deleted.
    pub(super) async fn delete(&self, key: &str) -> Result<()> {
        if let Some(folder) = &self.folder {
            // Where the library stages a file, and where a killed process leaves it.
            let mut staged = folder.path_to_filesystem(&Key::from(key))?.into_os_string();
            staged.push("#1");
            tokio::fs::remove_file(staged).await.ok();
        }
        match self.store.delete(&Key::from(key)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}
