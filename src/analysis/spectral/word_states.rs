//! The states of words, alone or inside a text.

use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Lexicon;
use crate::{
    checkpoint::Checkpoint,
    domain::{Code, Result},
    engine::{Model, Spanned},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Context {
    /// A space and the word, after BOS, or EOS if there is no BOS.
    #[default]
    Prefixed,
    /// The word alone, as in the paper. That puts it on the attention sink.
    Bare,
}

impl Context {
    fn prefix(self, model: &Model) -> Result<Vec<u32>> {
        let no_start = || {
            Code::BadCheckpoint
                .because("the model names no BOS or EOS token to put before a word; use \"context\": \"bare\"")
        };
        Ok(if self == Self::Bare {
            Vec::new()
        } else {
            vec![model.checkpoint().tokenizer()?.start().ok_or_else(no_start)?]
        })
    }

    /// Each word of the lexicon, with all of its tokens as the span, or only its last.
    pub fn words(self, model: &Model, lexicon: &Lexicon<'_>, last_only: bool) -> Result<Vec<Spanned>> {
        let (tokenizer, prefix) = (model.checkpoint().tokenizer()?, self.prefix(model)?);
        let encode = |word: &&str| {
            let own = tokenizer.bare(&if self == Self::Bare { word.to_string() } else { format!(" {word}") })?;
            let tokens = [prefix.as_slice(), &own].concat();
            model.check_length(word, &own).and_then(|()| model.check_length(word, &tokens))?;
            let span = if last_only { tokens.len() - 1 } else { prefix.len() }..tokens.len();
            Ok(Spanned { tokens, spans: vec![span] })
        };
        lexicon.words.iter().map(encode).collect()
    }

    /// A text with the tokens that overlap each range of its bytes, or `None` where no token does.
    /// It ends at the last token needed, and is cut at the front to what the model can take.
    pub fn within(self, model: &Model, text: &str, ranges: &[Range<usize>]) -> Result<(Spanned, Vec<bool>)> {
        let (prefix, placed) = (self.prefix(model)?, model.checkpoint().tokenizer()?.with_offsets(text)?);
        let overlapping = |range: &Range<usize>| {
            placed
                .iter()
                .positions(|(_, bytes)| bytes.start < range.end && range.start < bytes.end)
                .minmax()
                .into_option()
        };
        let found = ranges.iter().map(overlapping).collect_vec();
        let end = found.iter().flatten().map(|(_, last)| last + 1).max().unwrap_or(0);
        let start = (end + prefix.len()).saturating_sub(model.max_tokens()).min(end);
        let found = found.into_iter().map(|found| found.filter(|(first, _)| *first >= start)).collect_vec();
        let spans = found
            .iter()
            .flatten()
            .map(|(first, last)| first - start + prefix.len()..last + 1 - start + prefix.len())
            .collect();
        let tokens = prefix.into_iter().chain(placed[start..end].iter().map(|(token, _)| *token)).collect();
        Ok((Spanned { tokens, spans }, found.iter().map(Option::is_some).collect()))
    }
}

/// For each word, its token if it is only one after a space.
pub fn single_tokens(checkpoint: &Checkpoint, lexicon: &Lexicon<'_>) -> Result<Vec<Option<usize>>> {
    let (tokenizer, rows) = (checkpoint.tokenizer()?, checkpoint.head()?.weight.rows());
    let single = |word: &&str| {
        Ok(tokenizer
            .bare(&format!(" {word}"))?
            .into_iter()
            .exactly_one()
            .ok()
            .filter(|&token| !tokenizer.is_special(token) && (token as usize) < rows))
    };
    lexicon.words.iter().map(single).map_ok(|token| token.map(|token| token as usize)).collect()
}
