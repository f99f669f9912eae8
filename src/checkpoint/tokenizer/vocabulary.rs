//! The whole words of a tokenizer, which is all that a weights-only job needs of it.

use std::collections::HashMap;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::sources::Source;
use crate::domain::{Code, Result};

/// How byte-level and SentencePiece vocabularies write a leading space.
const SPACE_MARKS: [char; 3] = ['Ġ', '▁', ' '];

/// Lower-case words of three letters or more that are one token after a space.
pub struct Vocabulary {
    ids: HashMap<String, usize>,
}

#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(borrow)]
    vocab: &'a RawValue,
}

fn tokens(text: &str) -> serde_json::Result<HashMap<String, usize>> {
    let vocab = serde_json::from_str::<File>(text)?.model.vocab.get();
    if !vocab.starts_with('[') {
        return serde_json::from_str(vocab);
    }
    let scored: Vec<(String, f64)> = serde_json::from_str(vocab)?;
    Ok(scored.into_iter().enumerate().map(|(id, (token, _))| (token, id)).collect())
}

impl Vocabulary {
    /// Keeps the ids that have an embedding row.
    pub(in crate::checkpoint) fn new(source: Source, embedding_rows: usize) -> Result<Self> {
        let tokens = match source {
            Source::Json(text) => tokens(&text)
                .map_err(|error| Code::BadCheckpoint.because(format!("tokenizer.json is damaged: {error}")))?,
            Source::Pieces(pieces) => {
                pieces.tokens.into_iter().enumerate().rev().map(|(id, (token, _))| (token, id)).collect()
            }
        };
        let is_word = |text: &str| text.len() >= 3 && text.bytes().all(|byte| byte.is_ascii_lowercase());
        let words = |marks: &[char]| {
            let mut ids = HashMap::new();
            for (token, &id) in tokens.iter().filter(|(_, id)| **id < embedding_rows) {
                let word = if marks.is_empty() { Some(token.as_str()) } else { token.strip_prefix(marks) };
                if let Some(word) = word.filter(|word| is_word(word)) {
                    ids.entry(word.to_owned()).and_modify(|first: &mut usize| *first = id.min(*first)).or_insert(id);
                }
            }
            ids
        };
        let spaced = words(&SPACE_MARKS);
        // A vocabulary that marks no spaces splits on them, so its words stand bare.
        Ok(Self { ids: if spaced.is_empty() { words(&[]) } else { spaced } })
    }

    pub fn id(&self, word: &str) -> Option<usize> {
        self.ids.get(word).copied()
    }

    /// Tokenizers learn their commonest words first, so low ids stand for common words.
    pub fn commonest(&self, count: usize) -> Vec<(&str, usize)> {
        self.ids
            .iter()
            .map(|(word, &id)| (word.as_str(), id))
            .k_smallest_by_key(count, |&(word, id)| (id, word))
            .collect()
    }
}
