//! From a file's bytes to text, and the ways in which typed text is compared.

use itertools::Itertools;
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use crate::domain::{Code, Result, ensure};

/// One file of a set. A raw request body has no name.
pub struct NamedFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl NamedFile {
    /// UTF-8, or UTF-16 with a byte-order mark. Lines end in LF, accents are composed, and a
    /// Markdown fence around the whole is dropped.
    pub(super) fn text(&self) -> Result<String> {
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&self.bytes);
        ensure!(
            !self.bytes.starts_with(b"PK\x03\x04"),
            BadDataset,
            "the file is a workbook or a zip; save it as CSV UTF-8"
        );
        ensure!(!damaged, BadDataset, "the file is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)");
        ensure!(!text.contains('\0'), BadDataset, "the file holds NUL characters; save it as UTF-8 text");
        let text: String = text.replace("\r\n", "\n").replace('\r', "\n").nfc().collect();
        let fenced = text
            .trim()
            .strip_prefix("```")
            .and_then(|rest| rest.strip_suffix("```"))
            .and_then(|inner| Some(&inner[inner.find('\n')?..]));
        Ok(fenced.map_or_else(|| text.clone(), Into::into))
    }

    fn base_name(&self) -> &str {
        self.name.rsplit(['/', '\\']).next().unwrap_or(&self.name)
    }

    pub(super) fn stem(&self) -> &str {
        self.base_name().rsplit_once('.').map_or(self.base_name(), |(stem, _)| stem)
    }

    /// What systems and people leave beside a set's files.
    pub(super) fn is_litter(&self) -> bool {
        self.base_name().starts_with('.')
            || ["readme", "license", "licence", "thumbs", "desktop"].contains(&keyword(self.stem()).as_str())
    }
}

/// A prompt or a word as it looks: trimmed, with accents composed and no-break spaces plain.
/// These differ invisibly, yet would give a model other tokens.
pub fn typed(text: &str) -> String {
    text.trim().nfc().map(|c| if c == '\u{a0}' { ' ' } else { c }).collect()
}

/// A heading or keyword as it is compared: lower case, letters and digits only.
pub fn keyword(text: &str) -> String {
    text.nfkc().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Of names that differ only in case, the one written most, or else first.
pub fn commonest_spelling<'a>(names: impl Iterator<Item = &'a String> + Clone) -> String {
    let counts = names.clone().counts();
    names.min_by_key(|name| std::cmp::Reverse(counts[name])).cloned().unwrap_or_default()
}

/// A comment above JSON does not make it a table: it is then refused as JSON.
pub fn is_json(text: &str) -> bool {
    let mut lines = text
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with("//") && !line.starts_with('#'));
    let opens_list = |rest: &str| rest.trim_start().is_empty() || rest.trim_start().starts_with(['{', '"', ']']);
    lines.next().is_some_and(|line| line.starts_with('{') || line.strip_prefix('[').is_some_and(opens_list))
}

pub fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object.as_object()?.iter().find(|(key, value)| keyword(key) == name && !value.is_null()).map(|(_, value)| value)
}

/// The records of JSON Lines, of a list, or of an object's list named `list`, each with its place for messages.
pub fn json_records(text: &str, list: &str) -> Result<Vec<(String, Value)>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut records, mut line, mut counted) = (Vec::new(), 1, 0);
    while let Some(value) = values.next() {
        let value = value.map_err(|error| Code::BadDataset.because(format!("the file is not valid JSON: {error}")))?;
        line += text[counted..values.byte_offset()].matches('\n').count();
        counted = values.byte_offset();
        match field(&value, list).cloned().unwrap_or(value) {
            Value::Array(items) => {
                records.extend((1..).zip(items).map(|(index, item)| (format!("item {index}"), item)))
            }
            record => records.push((format!("row {line}"), record)),
        }
    }
    Ok(records)
}
