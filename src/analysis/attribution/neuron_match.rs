//! The neuron match: how many sampled reference neurons find one partner by both their responses.

use faer::MatRef;
use itertools::Itertools;

use super::responses::Responses;
use crate::{
    analysis::statistics::{mean, quantile},
    domain::{
        Rows,
        simd::{self, vectorized},
    },
};

/// Of each reference layer.
pub const SAMPLED_NEURONS: usize = 64;

/// Unrelated layer pairs stay below this count.
pub const ABOVE_CHANCE: usize = 10;

/// A layer pair with this count shares weights.
pub const DERIVED: usize = 24;

/// A neuron is found whole if both its responses correlate this well with a partner's.
const WHOLE: f32 = 0.8;

/// A control stays below this count where the match can tell neurons apart.
const CONTROL_NOISE: usize = 6;

/// How many pieces of a split neuron are put together again, at most.
const MOST_PIECES: usize = 32;

/// How many of the suspect's neurons a promising partner's output must stand out from.
const RIVALS: usize = 128;

/// A screen of more neurons than this finds their nearest by input on fewer words, which is enough for a real partner.
const LARGE_SCREEN: usize = 2048;
const FEWER_WORDS: usize = 112;

/// Sampled neurons whose correlations are held at once.
const BLOCK: usize = 256;

/// For each vector, the row of `layer` with the largest |correlation|.
fn best_rows(vectors: MatRef<'_, f32>, layer: MatRef<'_, f32>) -> Vec<(usize, f32)> {
    let mut best = Vec::with_capacity(vectors.nrows());
    for first in (0..vectors.nrows()).step_by(BLOCK) {
        let correlations = Rows::dots(vectors.subrows(first, BLOCK.min(vectors.nrows() - first)), layer);
        vectorized(
            #[inline(always)]
            || {
                for row in correlations.iter() {
                    let largest = simd::max(row, row, |x, _| x.abs());
                    let holds = |part: &[f32]| part.iter().fold(false, |found, x| found | (x.abs() == largest));
                    let part = row.chunks(64).position(holds).unwrap_or(0) * 64;
                    best.push((part + row[part..].iter().position(|x| x.abs() == largest).unwrap_or(0), largest));
                }
            },
        );
    }
    best
}

/// One layer of the suspect, ready to be searched.
pub struct SuspectLayer {
    pub responses: Responses,
    rivals: Rows,
    /// How many dimensions its responses can fill.
    rank: usize,
}

impl SuspectLayer {
    pub fn new(responses: Responses, width: usize) -> Self {
        let rivals = responses.output.select((0..responses.count()).step_by(responses.count().div_ceil(RIVALS).max(1)));
        Self { rank: width.min(rivals.width()), rivals, responses }
    }

    /// For each sampled neuron, its nearest by input and their |correlation|.
    fn nearest(&self, sampled: &Responses) -> Vec<(usize, f32)> {
        let layer = &self.responses.input;
        if layer.count() == 0 {
            return Vec::new();
        }
        let words = layer.width().min(if sampled.count() > LARGE_SCREEN { FEWER_WORDS } else { usize::MAX });
        let nearest = best_rows(sampled.input.view().subcols(0, words), layer.view().subcols(0, words));
        nearest
            .into_iter()
            .zip(sampled.input.iter())
            .map(|((neuron, _), own)| (neuron, simd::dot(own, layer.row(neuron)).abs()))
            .collect()
    }

    /// The sampled neurons whose nearest by output is their nearest by input, or a copy of it. The search
    /// by output is made only where that one's output beats a few rivals, which halves the cost.
    fn agreeing(&self, sampled: &Responses, nearest: &[(usize, f32)]) -> Vec<usize> {
        let (layer, rivals) = (&self.responses, best_rows(sampled.output.slice(0..nearest.len()), self.rivals.view()));
        // The slack is for a rival that is a copy of the partner.
        let stands_out = |&row: &usize| {
            simd::dot(sampled.output.row(row), layer.output.row(nearest[row].0)).abs() >= 0.9 * rivals[row].1
        };
        let promising = (0..nearest.len()).filter(stands_out).collect_vec();
        let by_output = best_rows(sampled.output.select(promising.iter().copied()).view(), layer.output.view());
        let agrees = |(row, (other, _)): &(usize, (usize, f32))| {
            *other == nearest[*row].0 || layer.is_copy(nearest[*row].0, layer, *other)
        };
        promising.into_iter().zip(by_output).filter(agrees).map(|(row, _)| row).collect()
    }

    /// The rows of `sampled` whose layers are worth counting in full, in order.
    pub fn screen(&self, sampled: &Responses) -> Vec<usize> {
        let nearest = self.nearest(sampled);
        nearest.iter().positions(|(_, by_input)| *by_input >= WHOLE).merge(self.agreeing(sampled, &nearest)).collect()
    }

    /// How well a sampled neuron's output is matched by the best sum of the neurons that share its
    /// input: the pieces of a split neuron, or the real one among decoys. The share of it that as
    /// many random directions would hold is taken off.
    fn rejoined(&self, sampled: &Responses, row: usize, nearest: f32) -> f32 {
        let (layer, output) = (&self.responses, sampled.output.row(row));
        let by_input = Rows::dots(sampled.input.slice(row..row + 1), layer.input.view()).into_values();
        let pieces = by_input.iter().positions(|correlation| correlation.abs() >= WHOLE.max(nearest - 0.02));
        let mut basis = Rows::zeros(0, output.len());
        for piece in pieces.take(MOST_PIECES.min(self.rank / 4)) {
            let mut own = layer.output.row(piece).to_vec();
            basis.iter().for_each(|earlier| {
                let overlap = simd::dot(&own, earlier);
                simd::add_scaled(&mut own, -overlap, earlier)
            });
            let length = simd::dot(&own, &own).sqrt();
            if length > 0.02 {
                basis.push(&own.iter().map(|x| x / length).collect_vec());
            }
        }
        let (held, chance) = (
            basis.iter().map(|direction| simd::dot(direction, output).powi(2)).sum::<f32>(),
            basis.count() as f32 / self.rank as f32,
        );
        ((held - chance) / (1.0 - chance)).max(0.0).sqrt()
    }

    fn count_once(&self, sampled: &Responses, nearest: &[(usize, f32)]) -> PairCount {
        let likeness = |row: usize| sampled.likeness(row, &self.responses, nearest[row].0).min(1.0);
        let agreeing = self.agreeing(sampled, nearest);
        let close =
            nearest.iter().positions(|(_, by_input)| *by_input >= WHOLE).unique_by(|&row| nearest[row].0).collect_vec();
        let whole = close.iter().map(|&row| match likeness(row) {
            alone if alone >= WHOLE => (row, alone),
            _ => (row, self.rejoined(sampled, row, nearest[row].1).min(nearest[row].1).min(1.0)),
        });
        let whole = whole.filter(|(_, likeness)| *likeness >= WHOLE).collect_vec();
        PairCount {
            agreeing: Found {
                count: agreeing.iter().map(|&row| nearest[row].0).unique().count(),
                likeness: usual_likeness(agreeing.iter().map(|&row| likeness(row).into()).collect()),
            },
            whole: Found {
                count: whole.len(),
                likeness: mean(whole.iter().map(|(_, likeness)| f64::from(*likeness))).unwrap_or(0.0),
            },
            whole_neurons: whole.iter().fold(0, |bits, (row, _)| bits | 1 << sampled.neurons[*row]),
            by_input: close.len(),
            ..PairCount::default()
        }
    }

    /// Where responses fill only a few dimensions, any neuron finds a partner. So a pair that shows anything
    /// is counted again with each sampled neuron given another's output, which no real partner has.
    pub fn count(&self, sampled: &Responses) -> PairCount {
        let nearest = self.nearest(sampled);
        let mut pair = self.count_once(sampled, &nearest);
        if pair.agreeing.count >= CONTROL_NOISE || pair.by_input > 0 {
            let control = self.count_once(&sampled.with_outputs_passed_on(), &nearest);
            pair.agreeing.count = beyond_control(pair.agreeing.count, control.agreeing.count);
            pair.whole.count = beyond_control(pair.whole.count, control.whole.count);
            (pair.control, pair.control_neurons) =
                (control.agreeing.count.max(control.whole.count), control.whole_neurons);
        }
        pair
    }
}

/// The mean, without the few partners far below the rest. A neuron that was pruned away can find one by
/// chance, and that one would outweigh all that tells two close relatives apart.
fn usual_likeness(likenesses: Vec<f64>) -> f64 {
    let least = if likenesses.is_empty() { 0.0 } else { 0.75 * quantile(likenesses.clone(), 0.5) };
    mean(likenesses.into_iter().filter(|&likeness| likeness >= least)).unwrap_or(0.0)
}

/// What is left of a count once twice its control is taken off, unless the control is as low as usual.
pub fn beyond_control(count: usize, control: usize) -> usize {
    if control < CONTROL_NOISE { count } else { count.saturating_sub(2 * control) }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Found {
    /// Distinct partners.
    pub count: usize,
    /// How well the neurons correlate with them, on average.
    pub likeness: f64,
}

/// One reference layer against one suspect layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairCount {
    /// Neurons whose nearest by input is also their nearest by output.
    pub agreeing: Found,
    /// Neurons that are there nearly unchanged, in one piece or in several.
    pub whole: Found,
    /// A bit for each of those.
    pub whole_neurons: u64,
    /// Distinct partners that are close by input, whatever their output.
    pub by_input: usize,
    /// The control's larger count, and a bit for each neuron that it finds whole.
    pub control: usize,
    pub control_neurons: u64,
}

#[cfg(test)]
mod tests {
    use super::usual_likeness;

    #[test]
    fn a_chance_partner_does_not_lower_the_likeness() {
        assert_eq!(usual_likeness(vec![1.0, 0.875, 0.25, 1.0, 0.875]), 0.9375);
        assert_eq!(usual_likeness(vec![0.25, 0.25]), 0.25);
        assert_eq!(usual_likeness(Vec::new()), 0.0);
    }
}
