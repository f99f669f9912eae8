//! Text to token ids, as transformers would encode it.

mod pieces;
mod sources;
mod vocabulary;

use serde_json::Value;

pub(super) use self::sources::{Source, read as read_source};
pub use self::vocabulary::Vocabulary;
use crate::domain::{Code, Error, Result, ensure};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    embedding_rows: usize,
    start: Option<u32>,
    bos: Option<u32>,
    /// What the settings put before and after a prompt, whether or not the tokenizer's own template does.
    around: [Vec<u32>; 2],
}

/// A setting of our own: tokens that a family's code puts before every prompt.
const PREFIX: &str = "forebear_prefix";

fn damaged(error: tokenizers::Error) -> Error {
    Code::BadCheckpoint.because(format!("the tokenizer cannot be used: {error}"))
}

/// The library panics on some malformed files, when it reads them or when it first uses them.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err("it is malformed".into())).map_err(damaged)
}

/// Settings name a token by its text, or by an object that holds it.
fn token_text(setting: &Value) -> Option<&str> {
    setting.as_str().or(setting["content"].as_str())
}

impl Tokenizer {
    pub(super) fn new((source, settings): (Source, Value), config: &Value, embedding_rows: usize) -> Result<Self> {
        let (text, has_template) = match source {
            Source::Json(text) => (text, true),
            Source::Pieces(pieces) => (pieces.to_json()?.to_string(), false),
        };
        let mut inner: tokenizers::Tokenizer = guarded(|| text.parse())?;
        // Trainers save these switched on, and they would move or cut the last token.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;

        let token = |name: &str| {
            let (named, numbered) = (token_text(&settings[name]), &config[format!("{name}_id")]);
            let numbered = numbered.as_u64().or(numbered[0].as_u64()).and_then(|id| u32::try_from(id).ok());
            [named.and_then(|text| inner.token_to_id(text)), numbered]
                .map(|id| id.filter(|&id| (id as usize) < embedding_rows))
        };
        let (bos, eos) = (token("bos_token"), token("eos_token"));
        let (start, bos, eos) = (bos[0].or(eos[0]).or(bos[1]).or(eos[1]), bos[0].or(bos[1]), eos[0].or(eos[1]));
        let prefix = settings[PREFIX].as_array().into_iter().flatten().filter(|_| !has_template);
        let prefix: Vec<u32> = prefix.filter_map(|token| inner.token_to_id(token.as_str()?)).collect();
        let before = bos.filter(|_| settings["add_bos_token"] == true);
        let after = eos.filter(|_| settings["add_eos_token"] == true && !has_template);
        Ok(Self {
            inner,
            embedding_rows,
            start,
            bos,
            around: [before.into_iter().chain(prefix).collect(), after.into_iter().collect()],
        })
    }

    /// A prompt, with the tokenizer's own special tokens and no chat template. It never starts with two BOS.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let (encoding, [before, after]) = (guarded(|| self.inner.encode_fast(text, true))?, &self.around);
        let ids: Vec<u32> = [before, encoding.get_ids(), after].concat();
        let leading = ids.iter().take_while(|&&id| Some(id) == self.bos).count();
        self.checked(&ids[leading.saturating_sub(1)..])
    }

    /// A text's own tokens, with no special ones added.
    pub fn bare(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(guarded(|| self.inner.encode_fast(text, false))?.get_ids())
    }

    /// The same, each with the bytes of the text that it covers.
    pub fn with_offsets(&self, text: &str) -> Result<Vec<(u32, std::ops::Range<usize>)>> {
        let encoding = guarded(|| self.inner.encode(text, false))?;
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
        guarded(|| self.inner.decode(&[id], false)).unwrap_or_default()
    }
}
