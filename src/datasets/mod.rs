//! Parses the files that researchers bring.

mod probe_file;
mod probe_groups;
mod probes;
mod table;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

pub use probes::{Difficulty, Group, ProbeSet, Variants};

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
}

impl DatasetKind {
    pub fn noun(self) -> String {
        self.to_string().replace('_', " ")
    }
}

/// One file of a set. A raw request body has no name.
pub struct NamedFile {
    pub name: String,
    pub bytes: Vec<u8>,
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

impl NamedFile {
    /// UTF-8, or UTF-16 with a byte-order mark, with every line ended by LF.
    fn text(&self) -> Result<String> {
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&self.bytes);
        ensure!(
            !self.bytes.starts_with(b"PK\x03\x04"),
            BadDataset,
            "the file is a workbook or a zip; save it as CSV UTF-8"
        );
        ensure!(
            !damaged && !text.contains('\0'),
            BadDataset,
            "the file is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)"
        );
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    }
}

fn only_file(files: &[NamedFile], kind: DatasetKind) -> Result<&NamedFile> {
    ensure!(files.len() == 1, BadDataset, "a {} is one file, and {} were sent", kind.noun(), files.len());
    Ok(&files[0])
}

/// A heading or keyword as it is compared: lower case, letters and digits only.
fn keyword(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
