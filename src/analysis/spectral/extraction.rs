//! The ways of turning word pairs into a direction. States and directions are in the eigenbasis.

use itertools::Itertools;
use rand::RngExt;

use super::{Lexicon, NullFigures, Spectrum, logistic::Logistic};
pub use super::{
    concept_figures::{Bench, Directions},
    gini::Gauge,
};
use crate::{
    analysis::algebra::generator,
    checkpoint::Checkpoint,
    domain::{
        Result, Rows,
        simd::{self, vectorized},
    },
};

const VOCABULARY_PAIRS: usize = 1000;
const FOLDS: usize = 5;

pub trait Extraction: Sync {
    const FEWEST_PAIRS: usize = 1;
    /// What it can use, for the reason that a concept has too few.
    const PAIRS: &str = "pairs";
    /// The matched null's first round of draws.
    const FIRST_DRAWS: usize = 1000;

    fn knows(&self, _word: usize) -> bool {
        true
    }

    /// `None` if the pairs give none.
    fn direction(&self, pairs: &[[usize; 2]]) -> Result<Option<Vec<f32>>>;

    fn accuracy(&self, _pairs: &[[usize; 2]]) -> Result<Option<f64>> {
        Ok(None)
    }
}

/// The mean of second word less first.
pub struct MeanDifference<'a>(pub &'a Rows);

impl Extraction for MeanDifference<'_> {
    fn direction(&self, pairs: &[[usize; 2]]) -> Result<Option<Vec<f32>>> {
        let mut sum = vec![0.0; self.0.width()];
        vectorized(
            #[inline(always)]
            || {
                for &[first, second] in pairs {
                    for ((sum, first), second) in sum.iter_mut().zip(self.0.row(first)).zip(self.0.row(second)) {
                        *sum += second - first;
                    }
                }
            },
        );
        Ok(differ(pairs).then_some(sum))
    }
}

/// Two lists of the same words cancel exactly, and all that rounding would leave is noise.
fn differ(pairs: &[[usize; 2]]) -> bool {
    let total = |side: usize| pairs.iter().map(|pair| pair[side]).sum::<usize>();
    total(0) != total(1) || pairs.iter().map(|pair| pair[0]).sorted().ne(pairs.iter().map(|pair| pair[1]).sorted())
}

/// The weights of an L2 logistic regression that tells second words from first ones.
pub struct Probe<'a> {
    pub states: &'a Rows,
    pub c: f64,
}

impl Probe<'_> {
    fn fit(&self, pairs: &[[usize; 2]]) -> Result<Logistic> {
        Logistic::fit(self.states.select(pairs.iter().flatten().copied()), &[false, true].repeat(pairs.len()), self.c)
    }
}

impl Extraction for Probe<'_> {
    const FEWEST_PAIRS: usize = 2;
    const FIRST_DRAWS: usize = 100;

    fn direction(&self, pairs: &[[usize; 2]]) -> Result<Option<Vec<f32>>> {
        differ(pairs).then(|| Ok(self.fit(pairs)?.weights)).transpose()
    }

    /// The i-th distinct pair is held out, with its repeats, in fold i mod 5.
    fn accuracy(&self, pairs: &[[usize; 2]]) -> Result<Option<f64>> {
        let (distinct, mut right) =
            (pairs.iter().unique().zip(0..).collect::<std::collections::HashMap<_, usize>>(), 0);
        if distinct.len() < 2 {
            return Ok(None);
        }
        for fold in 0..FOLDS.min(distinct.len()) {
            let (held_out, kept): (Vec<_>, Vec<_>) = pairs.iter().partition(|pair| distinct[pair] % FOLDS == fold);
            let probe = self.fit(&kept)?;
            let says_second = |word: usize| simd::dot(&probe.weights, self.states.row(word)) + probe.intercept > 0.0;
            right += held_out
                .iter()
                .map(|[first, second]: &[usize; 2]| {
                    usize::from(!says_second(*first)) + usize::from(says_second(*second))
                })
                .sum::<usize>();
        }
        Ok(Some(right as f64 / (2 * pairs.len()) as f64))
    }
}

/// The mean difference of output-head rows, for words that are one token after a space.
pub struct HeadRows {
    rows: Rows,
    single: Vec<bool>,
}

impl HeadRows {
    pub fn read(checkpoint: &Checkpoint, lexicon: &Lexicon<'_>, spectrum: &Spectrum) -> Result<Self> {
        let tokens = super::word_states::single_tokens(checkpoint, lexicon)?;
        let rows = checkpoint.head()?.weight.select(&tokens.iter().map(|token| token.unwrap_or(0)).collect_vec())?;
        Ok(Self { rows: spectrum.coordinates(&rows), single: tokens.iter().map(Option::is_some).collect() })
    }

    pub fn vocabulary_null(checkpoint: &Checkpoint, spectrum: &Spectrum, seed: u64) -> Result<Option<NullFigures>> {
        let (head, mut random) = (&checkpoint.head()?.weight, generator(seed, "vocabulary null"));
        let rows = spectrum.coordinates(
            &head.select(&(0..2 * VOCABULARY_PAIRS).map(|_| random.random_range(0..head.rows())).collect_vec())?,
        );
        let (gauge, contrast) = (Gauge::new(spectrum, true), MeanDifference(&rows));
        let draws = (0..VOCABULARY_PAIRS)
            .filter_map(|pair| gauge.measure(&contrast.direction(&[[2 * pair, 2 * pair + 1]]).ok()??));
        Ok(NullFigures::of(&draws.collect_vec()))
    }
}

impl Extraction for HeadRows {
    const FEWEST_PAIRS: usize = 3;
    const PAIRS: &str = "pairs in which both words are one token";

    fn knows(&self, word: usize) -> bool {
        self.single[word]
    }

    fn direction(&self, pairs: &[[usize; 2]]) -> Result<Option<Vec<f32>>> {
        MeanDifference(&self.rows).direction(pairs)
    }
}
