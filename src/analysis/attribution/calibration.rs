//! How often unrelated models reach a count, as measured, and corrected for the size of a search.

use std::{collections::HashMap, sync::LazyLock};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    evidence::{Evidence, Look},
    neuron_match::SAMPLED_NEURONS,
};

/// In a residual stream narrower than this, unrelated neurons have less room to differ.
pub const NARROW: usize = 128;

/// Past the highest count that was measured, each further neuron is taken to divide the rate by no
/// more than 2, though the measured tails fall faster.
const STEEPEST_FALL: f64 = 0.5;

/// How many layer pairs had each count, from 0 up.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Tally {
    /// Two first layers, or two last ones. They do the same work in any model, so they agree more often.
    pub ends: Vec<u64>,
    pub others: Vec<u64>,
}

impl Tally {
    pub fn of(counts: impl Iterator<Item = (bool, usize)>) -> Self {
        let mut tally = Self::default();
        for (at_an_end, count) in counts {
            let pairs = if at_an_end { &mut tally.ends } else { &mut tally.others };
            pairs.resize(pairs.len().max(count + 1), 0);
            pairs[count] += 1;
        }
        tally
    }
}

/// What `scripts/provenance.py calibrate` counted.
#[derive(Deserialize)]
struct Null {
    model_pairs: u64,
    wide: HashMap<Look, Tally>,
    narrow: HashMap<Look, Tally>,
}

static NULL: LazyLock<Null> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../assets/calibration.json")).expect("it is part of the program")
});

/// The share of unrelated layer pairs that reach `count`. One more pair than was seen is taken to reach
/// it, and past the highest count seen the tail goes on falling as it did over its counts from 2.
fn tail(pairs: &[u64], count: usize) -> f64 {
    let reaching = |count: usize| pairs.iter().skip(count).sum::<u64>() as f64;
    let beyond: f64 = (3..pairs.len()).map(reaching).sum();
    let fall = (beyond / (beyond + reaching(2)).max(1.0)).max(STEEPEST_FALL);
    (reaching(count) + 1.0) / (reaching(0) + 1.0) * fall.powi(count.saturating_sub(pairs.len()) as i32)
}

/// The null of one search.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Calibration {
    /// Counts that this search made, over all references and looks.
    pub counts_searched: u64,
    /// The pairs of unrelated models on which the null was measured.
    pub unrelated_model_pairs: u64,
    /// Their counts of the kinds that this search made.
    pub unrelated_counts: u64,
    /// The highest of those. Rates past it are extrapolated.
    pub highest_unrelated_count: usize,
    /// For each count from 0 to 64, a bound on how often a suspect unrelated to every reference
    /// would reach it somewhere in this search.
    pub rates: Vec<f64>,
}

impl Calibration {
    pub fn of<'a>(evidence: impl Iterator<Item = &'a Evidence>) -> Self {
        let mut searched = HashMap::<(bool, Look, bool), u64>::new();
        for (narrow, counts) in
            evidence.flat_map(|evidence| evidence.looks().into_iter().map(|counts| (evidence.narrow, counts)))
        {
            for (ends, pairs) in [(true, &counts.tally.ends), (false, &counts.tally.others)] {
                *searched.entry((narrow, counts.look, ends)).or_default() += pairs.iter().sum::<u64>();
            }
        }
        let null = |(narrow, look, ends): (bool, Look, bool)| {
            let tally = if narrow { &NULL.narrow } else { &NULL.wide }.get(&look);
            tally.map_or(&[][..], |tally| if ends { &tally.ends } else { &tally.others })
        };
        let mut kinds: Vec<_> =
            searched.into_iter().filter(|(_, pairs)| *pairs > 0).map(|(kind, pairs)| (null(kind), pairs)).collect();
        kinds.sort();
        let rate = |count| kinds.iter().map(|(null, pairs)| *pairs as f64 * tail(null, count)).sum::<f64>().min(1.0);
        Self {
            counts_searched: kinds.iter().map(|(_, pairs)| pairs).sum(),
            unrelated_model_pairs: NULL.model_pairs,
            unrelated_counts: kinds.iter().flat_map(|(null, _)| *null).sum(),
            highest_unrelated_count: kinds.iter().map(|(null, _)| null.len().saturating_sub(1)).max().unwrap_or(0),
            rates: (0..=SAMPLED_NEURONS).map(rate).collect(),
        }
    }

    pub fn rate(&self, count: usize) -> f64 {
        self.rates.get(count).copied().unwrap_or(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_what_was_counted_and_then_falls_by_half() {
        let pairs = [900, 90, 8, 1];
        assert_eq!([0, 1, 2, 3, 4, 6].map(|count| 1000.0 * tail(&pairs, count)), [1000.0, 100.0, 10.0, 2.0, 1.0, 0.25]);
    }

    #[test]
    fn a_tail_that_was_seen_to_fall_slowly_goes_on_so() {
        // Of two pairs, one is 0 past 2 and the other 6 past it: the fall is 6 / (6 + 2).
        let pairs = [0, 0, 1, 0, 0, 0, 0, 0, 1];
        assert_eq!(tail(&pairs, 11) / tail(&pairs, 10), 0.75);
    }
}
