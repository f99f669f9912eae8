//! The matched null: as many random word pairs as a concept has, through the same extraction.

use rand::{RngExt, seq::IndexedRandom};
use rayon::prelude::*;

use super::{Figures, extraction::Extraction, gini::Gauge};
use crate::{
    analysis::{algebra::generator, statistics::beyond},
    domain::{Progress, Result},
};

const DRAWS_A_CONCEPT: usize = 20;

/// Once this many draws lie beyond a figure on either side, more would not make it significant.
const SETTLED: usize = 10;

/// Means of nulls drawn for the test of all concepts together.
const OVERALL_DRAWS: usize = 4000;

pub struct MatchedNull<'a, E> {
    pub extraction: &'a E,
    pub gauge: &'a Gauge<'a>,
    /// The words of all usable concepts.
    pub pool: &'a [usize],
    pub concepts: usize,
    pub seed: u64,
}

impl<E: Extraction> MatchedNull<'_, E> {
    /// The null of the concepts that have `pairs` pairs and these Gini deviations.
    ///
    /// Draws are doubled while any of them is still extreme, until its p-value could pass the
    /// correction for the number of concepts.
    pub fn draw(&self, pairs: usize, ginis: &[f64], progress: &Progress) -> Result<Vec<Figures>> {
        let (mut drawn, mut tried) = (Vec::new(), 0);
        let mut wanted = E::FIRST_DRAWS.max(DRAWS_A_CONCEPT * ginis.len());
        let most = wanted.max(1000).max(60 * self.concepts);
        while tried < wanted {
            let round = (tried..wanted).into_par_iter().map(|index| {
                progress.check()?;
                let mut random = generator(self.seed, &format!("null {pairs} {index}"));
                let chosen: Vec<[usize; 2]> =
                    (0..pairs).map(|_| [(); 2].map(|()| self.pool[random.random_range(0..self.pool.len())])).collect();
                Ok(self.extraction.direction(&chosen)?.and_then(|direction| self.gauge.measure(&direction)))
            });
            drawn.extend(round.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            tried = wanted;
            if ginis.iter().any(|&gini| beyond(gini, drawn.iter().map(|null: &Figures| null.gini)) < SETTLED) {
                wanted = most.min(2 * wanted);
            }
        }
        Ok(drawn)
    }
}

/// Draws of the mean Gini over concepts, each concept taking one draw of its own null.
pub fn overall_null(nulls: &[&[Figures]], seed: u64) -> Vec<f64> {
    let mut random = generator(seed, "overall null");
    let mut draw = || {
        nulls.iter().filter_map(|null| null.choose(&mut random)).map(|null| null.gini).sum::<f64>() / nulls.len() as f64
    };
    (0..OVERALL_DRAWS).map(|_| draw()).collect()
}
