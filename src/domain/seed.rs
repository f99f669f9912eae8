//! The secret from which words and neurons are drawn, so that a forger cannot target them.

use sha2::{Digest as _, Sha256};

use super::Digest;

/// Deliberately neither `Debug` nor `Serialize`: only its hash and its draws are ever shown.
#[derive(Clone)]
pub struct Seed([u8; 32]);

impl Seed {
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub fn hash(&self) -> Digest {
        self.rank("identity", b"")
    }

    /// An item's place in a secret shuffle. It depends on no other item, so two models with
    /// overlapping vocabularies, or of one shape, draw the same ones.
    pub fn rank(&self, purpose: &str, item: &[u8]) -> Digest {
        Sha256::new_with_prefix(self.0).chain_update(purpose).chain_update([0]).chain_update(item).into()
    }
}
