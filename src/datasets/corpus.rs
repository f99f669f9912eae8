//! A corpus: plain texts, or words of two languages with the contexts that they stand in.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::{
    Dataset, DatasetKind, NamedFile, is_json, json_records, keyword,
    table::{self, Column},
    typed,
};
use crate::domain::{Code, Result, ensure, fail};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Corpus {
    pub texts: Vec<String>,
    pub pairs: Vec<PairedWords>,
}

/// A word and its translation, each with texts that hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairedWords {
    pub word0: String,
    pub word1: String,
    pub contexts0: Vec<String>,
    pub contexts1: Vec<String>,
}

impl PairedWords {
    pub fn side(&self, second: bool) -> (&str, &[String]) {
        if second { (&self.word1, &self.contexts1) } else { (&self.word0, &self.contexts0) }
    }
}

impl Corpus {
    /// As plain texts, paired contexts mean their first language.
    pub fn texts(&self) -> Vec<&str> {
        self.texts.iter().chain(self.pairs.iter().flat_map(|pair| &pair.contexts0)).map(String::as_str).collect()
    }

    fn add_file(&mut self, text: &str, is_table: bool) -> Result<()> {
        if is_json(text) {
            return json_records(text, "texts")?
                .into_iter()
                .try_for_each(|(place, record)| self.add_record(record).map_err(|error| error.about(place)));
        }
        let column = [Column { headings: &["text", "passage", "sentence"], required: true }];
        // Prose can hold ", text,", so only a table's name or a first line of single words is believed.
        let is_header = |line: &str| {
            table::has_header(line, &column)
                && !line.split([',', ';', '\t', '|']).any(|cell| cell.trim().contains([' ', '.']))
        };
        if is_table || text.lines().find(|line| !line.trim().is_empty()).is_some_and(is_header) {
            self.texts.extend(
                table::read(text, &column)?.into_iter().flat_map(|row| row.cells).filter(|text| !text.is_empty()),
            );
        } else {
            self.texts.extend(paragraphs(text).iter().map(|text| typed(text)));
        }
        Ok(())
    }

    /// JSON is written by programs, so its no-break spaces are meant, and stay.
    fn add_record(&mut self, record: Value) -> Result<()> {
        let record = match record {
            Value::Object(fields) => fields.into_iter().map(|(key, value)| (keyword(&key), value)).collect(),
            other => other,
        };
        if let Some(text) = record.as_str().or(record["text"].as_str()) {
            self.texts.extend(Some(text.nfc().collect::<String>()).filter(|text| !text.trim().is_empty()));
            return Ok(());
        }
        let pair = serde_path_to_error::deserialize(record);
        self.pairs.push(pair.map_err(|error| {
            Code::BadDataset
                .because(format!("a record needs `text`, or word0, word1, contexts0 and contexts1 ({error})"))
        })?);
        Ok(())
    }
}

/// A text a line, unless the file is prose wrapped to a width, with blank lines between its texts.
fn paragraphs(text: &str) -> Vec<String> {
    let lines = text.lines().map(str::trim).collect_vec();
    let blocks = lines.split(|line| line.is_empty()).filter(|block| !block.is_empty()).collect_vec();
    let inner = blocks.iter().flat_map(|block| block.windows(2)).collect_vec();
    let runs_on = |pair: &&&[&str]| {
        (40..=120).contains(&pair[0].chars().count()) && pair[0].ends_with(|c: char| c.is_alphanumeric() || c == ',')
    };
    if blocks.len() > 1 && 2 * inner.iter().filter(runs_on).count() > inner.len() {
        blocks.iter().map(|block| block.join(" ")).collect()
    } else {
        blocks.concat().into_iter().map_into().collect()
    }
}

impl Dataset for Corpus {
    const KIND: DatasetKind = DatasetKind::Corpus;

    fn parse(files: &[NamedFile]) -> Result<Self> {
        let mut corpus = Self::default();
        for file in files.iter().filter(|file| !file.is_litter()).sorted_by_key(|file| &file.name) {
            let is_table = [".csv", ".tsv"].iter().any(|ending| file.name.to_lowercase().ends_with(ending));
            let added = file.text().and_then(|text| corpus.add_file(&text, is_table));
            added.map_err(|error| if files.len() > 1 { error.about(&file.name) } else { error })?;
        }
        for PairedWords { word0, word1, contexts0, contexts1 } in &mut corpus.pairs {
            [word0, word1].into_iter().chain(contexts0).chain(contexts1).for_each(|text| *text = text.nfc().collect());
        }
        ensure!(!corpus.texts().is_empty(), BadDataset, "the corpus holds no text");
        if !corpus.texts.is_empty() && !corpus.pairs.is_empty() {
            fail!(BadDataset, "the corpus mixes plain texts with paired contexts; send them as two");
        }
        Ok(corpus)
    }

    fn builtin() -> Result<Self> {
        Ok(Self { texts: paragraphs(include_str!("../../assets/passages.txt")), pairs: Vec::new() })
    }

    fn summary(&self) -> Value {
        serde_json::json!({"texts": self.texts().len(), "word_pairs": self.pairs.len()})
    }
}
