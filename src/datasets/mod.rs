//! Parses the files that researchers bring.

mod concepts;
mod corpus;
mod probe_file;
mod probe_groups;
mod probes;
mod sae;
mod sae_tensors;
mod table;
mod text;
mod treebank;

pub use concepts::{Concept, ConceptSet};
pub use corpus::{Corpus, PairedWords};
pub use probes::{Difficulty, Group, ProbeSet, Variants};
pub use sae::{Gate, Sae, SaeFormat, Scaling};
pub use sae_tensors::MAX_SAE_BYTES;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use text::NamedFile;
use text::{commonest_spelling, is_json, json_records, keyword, typed};
pub use treebank::Treebank;
use utoipa::ToSchema;

use crate::domain::{Digest, Result, ensure};

/// The name by which a request asks for the set that ships with the product.
pub const BUILTIN: &str = "builtin";

/// The most that the files of one set may take.
pub const MAX_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DatasetKind {
    ProbeSet,
    ConceptSet,
    Corpus,
    Treebank,
    Sae,
}

impl DatasetKind {
    pub fn noun(self) -> String {
        self.to_string().replace('_', " ")
    }
}

/// A set in its parsed form, which is also the form in which it is stored.
pub trait Dataset: Serialize + DeserializeOwned + Send + 'static {
    const KIND: DatasetKind;

    fn parse(files: &[NamedFile]) -> Result<Self>;

    fn builtin() -> Result<Self>;

    /// Counts that let a user see that the files were understood.
    fn summary(&self) -> serde_json::Value;

    /// The same for any files that parse alike.
    fn digest(&self) -> Result<Digest> {
        Ok(Digest::of(serde_json::to_vec(self)?))
    }
}

fn only_file(files: &[NamedFile], kind: DatasetKind) -> Result<&NamedFile> {
    ensure!(files.len() == 1, BadDataset, "a {} is one file, and {} were sent", kind.noun(), files.len());
    Ok(&files[0])
}
