//! Text to token ids, as transformers would encode it.

use super::{
    ModelFiles,
    files::{CONFIG, TOKENIZER, TOKENIZER_CONFIG},
};
use crate::domain::{Code, Error, Result, ensure};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    embedding_rows: usize,
    start: Option<u32>,
}

fn damaged(error: tokenizers::Error) -> Error {
    Code::BadCheckpoint.because(format!("{TOKENIZER} cannot be used: {error}"))
}

impl Tokenizer {
    pub(super) fn read(files: &ModelFiles, embedding_rows: usize) -> Result<Self> {
        let text = files.small(TOKENIZER)?;
        // The library panics on some malformed files.
        let parsed = std::panic::catch_unwind(|| text.parse::<tokenizers::Tokenizer>());
        let mut inner = parsed.unwrap_or_else(|_| Err("it is malformed".into())).map_err(damaged)?;
        // Trainers save these switched on, and they would move or cut the last token.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;

        let settings = if files.has(TOKENIZER_CONFIG) { files.json(TOKENIZER_CONFIG)? } else { Default::default() };
        let config = files.json(CONFIG)?;
        let named = |key: &str| inner.token_to_id(settings[key].as_str().or(settings[key]["content"].as_str())?);
        let numbered = |key: &str| u32::try_from(config[key].as_u64().or(config[key][0].as_u64())?).ok();
        let start = [named("bos_token"), named("eos_token"), numbered("bos_token_id"), numbered("eos_token_id")];
        let start = start.into_iter().flatten().find(|&id| (id as usize) < embedding_rows);
        Ok(Self { inner, embedding_rows, start })
    }

    /// A prompt, with the tokenizer's own special tokens and no chat template.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(self.inner.encode_fast(text, true).map_err(damaged)?.get_ids())
    }

    /// A text's own tokens, with no special ones added.
    pub fn bare(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(self.inner.encode_fast(text, false).map_err(damaged)?.get_ids())
    }

    /// The same, each with the bytes of the text that it covers.
    pub fn with_offsets(&self, text: &str) -> Result<Vec<(u32, std::ops::Range<usize>)>> {
        let encoding = self.inner.encode(text, false).map_err(damaged)?;
        Ok(self
            .checked(encoding.get_ids())?
            .into_iter()
            .zip(encoding.get_offsets().iter().map(|&(start, end)| start..end))
            .collect())
    }

    /// Such as BOS, or the stand-in for an unknown word.
    pub fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    pub fn ordinary_tokens(&self) -> impl Iterator<Item = u32> {
        (0..self.embedding_rows as u32).filter(|&id| !self.is_special(id))
    }

    fn checked(&self, ids: &[u32]) -> Result<Vec<u32>> {
        let highest = ids.iter().max().map_or(0, |&id| id as usize);
        let rows = self.embedding_rows;
        ensure!(
            highest < rows,
            BadCheckpoint,
            "the tokenizer gives id {highest}, but the embedding has only {rows} rows"
        );
        Ok(ids.to_vec())
    }

    /// The token that begins a text: BOS, or EOS where there is none.
    pub fn start(&self) -> Option<u32> {
        self.start
    }

    /// One token as a reader would see it.
    pub fn text(&self, id: u32) -> String {
        self.inner.decode(&[id], false).unwrap_or_default()
    }
}
