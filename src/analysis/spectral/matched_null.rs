//! The matched null: as many random word pairs as a concept has, through the same extraction.

use rand::RngExt;
use rayon::prelude::*;

use super::{Figures, extraction::Extraction, gini::Gauge};
use crate::{
    analysis::{
        algebra::generator,
        statistics::{beyond, mean},
    },
    domain::{Progress, Result},
};

const DRAWS_A_CONCEPT: usize = 20;

/// With this many draws for each test corrected for, a two-sided p-value can fall under 0.05.
const DRAWS_A_TEST: usize = 45;

/// Once this many draws lie beyond a figure on either side, more would not make it significant.
const SETTLED: usize = 10;

/// Each is a draw for every concept.
const FIRST_OVERALL_DRAWS: usize = 100;

pub struct MatchedNull<'a, E> {
    pub extraction: &'a E,
    pub gauge: &'a Gauge<'a>,
    /// The words of all usable concepts, sorted.
    pub pool: &'a [usize],
    pub seed: u64,
    pub progress: &'a Progress,
}

impl<E: Extraction> MatchedNull<'_, E> {
    fn random_words(&self, count: usize, purpose: &str) -> Vec<usize> {
        let mut random = generator(self.seed, purpose);
        (0..count).map(|_| self.pool[random.random_range(0..self.pool.len())]).collect()
    }

    fn measure(&self, pairs: &[[usize; 2]]) -> Result<Option<Figures>> {
        self.progress.check()?;
        Ok(self.extraction.direction(pairs)?.and_then(|direction| self.gauge.measure(&direction)))
    }

    /// The null of the concepts that have `pairs` pairs and these Gini deviations, among `tests` concepts.
    pub fn of_size(&self, pairs: usize, ginis: &[f64], tests: usize) -> Result<Vec<Figures>> {
        let draw = |index| self.measure(self.random_words(2 * pairs, &format!("null {pairs} {index}")).as_chunks().0);
        until_settled(E::FIRST_DRAWS.max(DRAWS_A_CONCEPT * ginis.len()), (DRAWS_A_TEST * tests).max(1000), ginis, draw)
    }

    /// The null of the mean Gini over concepts. Concepts that share words move together, so a draw
    /// replaces each word by one random word in all of them at once.
    pub fn of_all(&self, concepts: &[&[[usize; 2]]], gini: f64, tests: usize) -> Result<Vec<Figures>> {
        until_settled(FIRST_OVERALL_DRAWS, DRAWS_A_TEST * tests, &[gini], |index| {
            let stand_ins = self.random_words(self.pool.len(), &format!("overall null {index}"));
            let replace =
                |pair: &[usize; 2]| pair.map(|word| stand_ins[self.pool.partition_point(|&other| other < word)]);
            let each = concepts
                .iter()
                .map(|pairs| self.measure(&pairs.iter().map(replace).collect::<Vec<_>>()))
                .collect::<Result<Vec<_>>>()?;
            Ok(mean(each.iter().flatten().map(|figures| figures.gini))
                .map(|gini| Figures { gini, ..Figures::default() }))
        })
    }
}

/// Doubles the draws, up to `most`, while any of `ginis` is still extreme among them.
fn until_settled(
    first: usize,
    most: usize,
    ginis: &[f64],
    draw: impl Fn(usize) -> Result<Option<Figures>> + Sync,
) -> Result<Vec<Figures>> {
    let (mut drawn, mut tried, mut wanted) = (Vec::<Figures>::new(), 0, first);
    while tried < wanted {
        drawn.extend((tried..wanted).into_par_iter().map(&draw).collect::<Result<Vec<_>>>()?.into_iter().flatten());
        tried = wanted;
        if ginis.iter().any(|&gini| beyond(gini, drawn.iter().map(|null| null.gini)) < SETTLED) {
            wanted = most.min(2 * wanted);
        }
    }
    Ok(drawn)
}
