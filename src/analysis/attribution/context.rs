//! How alike two models' embeddings and tokenizers are. Unrelated models share both, so neither carries a verdict.

use std::collections::HashSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Fingerprint, fingerprint::COMMON_WORDS, patches::cosine, responses::WordRows};
use crate::{
    checkpoint::{Checkpoint, NormKind},
    domain::{Result, Rows},
};

const WORDS: usize = 96;

/// All are null for a reference that could not be read.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Similarities)]
pub struct Context {
    /// The correlation between the two embeddings' word-to-word cosines, which no rotation changes.
    /// Unrelated models reach 0.9. Null if too few words are shared.
    pub embedding_similarity: Option<f64>,
    /// The cosine between the words' centred rows themselves. Null also if the widths differ.
    pub embedding_cosine: Option<f64>,
    /// Of the words that are among either tokenizer's 4,096 commonest, the share that are among both's.
    pub tokenizer_similarity: Option<f64>,
}

/// The suspect's side.
pub struct Lexicon<'a> {
    suspect: &'a Checkpoint,
    commonest: HashSet<&'a str>,
}

/// The cosines between all pairs of rows, about their mean.
fn geometry(rows: &Rows) -> Vec<f32> {
    let cosines = Rows::dots(rows.view(), rows.view());
    let pairs = cosines.iter().enumerate().flat_map(|(row, cosines)| &cosines[..row]).copied().collect_vec();
    let mean = pairs.iter().sum::<f32>() / pairs.len() as f32;
    pairs.into_iter().map(|cosine| cosine - mean).collect()
}

impl<'a> Lexicon<'a> {
    pub fn new(suspect: &'a Checkpoint) -> Result<Self> {
        Ok(Self {
            suspect,
            commonest: suspect.vocabulary()?.commonest(COMMON_WORDS).into_iter().map(|(word, _)| word).collect(),
        })
    }

    pub fn compare(&self, reference: &Fingerprint) -> Result<Context> {
        let (vocabulary, theirs) = (self.suspect.vocabulary()?, reference.common_words());
        let theirs = &theirs[..theirs.len().min(COMMON_WORDS)];
        let shared = theirs.iter().positions(|word| self.commonest.contains(word.as_str())).collect_vec();
        let tokenizer_similarity =
            Some(shared.len() as f64 / (theirs.len() + self.commonest.len() - shared.len()).max(1) as f64);
        if shared.len() < WORDS / 3 {
            return Ok(Context { embedding_similarity: None, embedding_cosine: None, tokenizer_similarity });
        }
        let chosen = shared.iter().copied().step_by(shared.len().div_ceil(WORDS)).collect_vec();
        let ids = chosen.iter().filter_map(|&row| vocabulary.id(&theirs[row])).collect_vec();
        let ours = self.suspect.get(crate::checkpoint::Role::Embedding, None)?.weight.select(&ids)?;
        let [ours, theirs] = [ours, reference.embedding_rows(&chosen)?]
            .map(|rows| WordRows::new(rows, NormKind::Rms).of_unit_length().about_their_mean().of_unit_length());
        let (ours, theirs) = (ours.rows(), theirs.rows());
        // Two embeddings in which all words are one say nothing of each other.
        let varies = ours.values().iter().any(|value| *value != 0.0);
        Ok(Context {
            embedding_similarity: varies.then(|| cosine(&geometry(ours), &geometry(theirs))),
            embedding_cosine: (varies && ours.width() == theirs.width())
                .then(|| cosine(ours.values(), theirs.values())),
            tokenizer_similarity,
        })
    }
}

impl Context {
    /// Whether one embedding was taken from the other, as it is or rotated.
    pub fn shares_embeddings(&self) -> bool {
        self.embedding_cosine.is_some_and(|cosine| cosine >= 0.5)
            || self.embedding_similarity.is_some_and(|similarity| similarity >= 0.99)
    }
}
