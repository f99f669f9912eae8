//! The data folder: its lock, the admin key, and the address of the server that is using it.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::{
    domain::{Code, Result, ensure},
    store::new_key,
};

const LOCK: &str = "lock";
const KEY: &str = "admin.key";
const ADDRESS: &str = "address";

#[derive(Clone)]
pub struct DataDir(PathBuf);

/// The right to use a data folder. The system takes it back when the process ends, however it ends.
pub struct Lease {
    folder: DataDir,
    _lock: File,
}

impl DataDir {
    pub fn create(path: &Path) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| path.canonicalize());
        made.map(Self).map_err(|error| {
            Code::InvalidSettings.because(format!("the data folder {} cannot be made: {error}", path.display()))
        })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// `None` if another process has the folder.
    pub fn lease(&self) -> Result<Option<Lease>> {
        let unusable = |error| {
            Code::InvalidSettings.because(format!("the data folder {} cannot be used: {error}", self.0.display()))
        };
        let lock = File::create(self.0.join(LOCK)).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {
                std::fs::remove_file(self.0.join(ADDRESS)).ok();
                Ok(Some(Lease { folder: self.clone(), _lock: lock }))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(unusable(error)),
        }
    }

    /// Where the holder of the lease serves, once it has said.
    pub fn address(&self) -> Option<SocketAddr> {
        std::fs::read_to_string(self.0.join(ADDRESS)).ok()?.parse().ok()
    }

    /// The folder's own admin key, made if there is none yet.
    pub fn key(&self) -> Result<String> {
        let path = self.0.join(KEY);
        if !path.exists() {
            ensure!(
                self.address().is_none() || self.lease()?.is_some(),
                InvalidSettings,
                "the server on this data folder was given its key; set FOREBEAR_API_KEY to that key"
            );
            // Whoever is first wins, and nobody sees half a key.
            self.write(&new_key())?.persist_noclobber(&path).ok();
        }
        Ok(std::fs::read_to_string(path)?.trim().to_owned())
    }

    /// Readable only by its owner.
    fn write(&self, text: &str) -> Result<tempfile::NamedTempFile> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file)
    }
}

impl Lease {
    pub fn folder(&self) -> &DataDir {
        &self.folder
    }

    /// A key from the settings is never written down, and retires the folder's own.
    pub fn admin_key(&self, configured: Option<&str>) -> Result<String> {
        let Some(key) = configured else { return self.folder.key() };
        std::fs::remove_file(self.folder.0.join(KEY)).ok();
        Ok(key.into())
    }

    /// Tells other commands where to find the server.
    pub fn announce(&self, mut address: SocketAddr) -> Result<()> {
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                IpAddr::from(Ipv4Addr::LOCALHOST)
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        self.folder.write(&address.to_string())?.persist(self.folder.0.join(ADDRESS)).map_err(|error| error.error)?;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        std::fs::remove_file(self.folder.0.join(ADDRESS)).ok();
    }
}
