//! Identity by content.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use utoipa::ToSchema;

use super::{Code, Error, Result, json_as_text};

/// A SHA-256, written `sha256:HEX`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest([u8; 32]);

json_as_text!(
    Digest,
    "A SHA-256, written `sha256:HEX`.",
    "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub fn bytes(&self) -> [u8; 32] {
        self.0
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.strip_prefix("sha256:").and_then(|digits| hex::FromHex::from_hex(digits).ok());
        bytes
            .map(Self)
            .ok_or_else(|| Code::InvalidRequest.because(format!("{text:?} is not `sha256:` and 64 hex digits")))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct FileEntry {
    pub name: String,
    pub size: u64,
    pub sha256: Digest,
}

impl FileEntry {
    /// No file that is chosen for a model has such a name.
    const BASE: &str = "(base)";

    /// Stands in an adapter's manifest for the model that it changes.
    pub fn base(digest: Digest) -> Self {
        Self { name: Self::BASE.into(), size: 0, sha256: digest }
    }
}

/// The files that make a model, sorted by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Manifest(Vec<FileEntry>);

impl Manifest {
    pub fn new(mut files: Vec<FileEntry>) -> Self {
        files.sort();
        Self(files)
    }

    pub fn files(&self) -> &[FileEntry] {
        &self.0
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|file| file.name == name)
    }

    pub fn base(&self) -> Option<Digest> {
        self.0.iter().find(|file| file.name == FileEntry::BASE).map(|file| file.sha256)
    }

    /// The SHA-256 of a version line and one `HEX SIZE NAME` line a file.
    pub fn digest(&self) -> Digest {
        let mut hasher = Sha256::new_with_prefix("forebear-manifest 1\n");
        for file in &self.0 {
            hasher.update(format!("{} {} {}\n", file.sha256.hex(), file.size, file.name));
        }
        hasher.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_hashes_as_documented_in_any_order() {
        let entry = |name: &str| FileEntry { name: name.into(), size: 1, sha256: Digest::of(name) };
        let text = format!("forebear-manifest 1\n{} 1 a\n{} 1 b\n", Digest::of("a").hex(), Digest::of("b").hex());
        assert_eq!(Manifest::new(vec![entry("b"), entry("a")]).digest(), Digest::of(text));
    }
}
