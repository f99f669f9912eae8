//! The neuron match: how many sampled reference neurons find one partner by both their responses.

use itertools::Itertools;

use super::responses::Responses;
use crate::{
    analysis::statistics::{mean, quantile},
    domain::{Result, Rows, simd},
    engine::{Bank, Compute, Nearest},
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

const FIRST_RIVALS: usize = 24;
/// A screen of more neurons than this finds their nearest by input from signs, which is enough for a real partner.
const LARGE_SCREEN: usize = 2048;

/// One layer of the suspect, ready to be searched.
pub struct SuspectLayer<'a> {
    responses: &'a Responses,
    inputs: Bank<'a>,
    outputs: Bank<'a>,
    /// A few, which most chance partners lose to, and then the rest.
    rivals: [Rows; 2],
    /// How many dimensions its responses can fill.
    rank: usize,
}

impl<'a> SuspectLayer<'a> {
    pub fn new(responses: &'a Responses, width: usize, compute: &'a Compute) -> Result<Self> {
        let rivals = responses.output.select((0..responses.count()).step_by(responses.count().div_ceil(RIVALS).max(1)));
        let few = rivals.count().min(FIRST_RIVALS);
        let (inputs, outputs) = (Bank::new(&responses.input, compute)?, Bank::new(&responses.output, compute)?);
        Ok(Self {
            rank: width.min(rivals.width()),
            rivals: [0..few, few..rivals.count()].map(|rows| rivals.select(rows)),
            responses,
            inputs,
            outputs,
        })
    }

    /// The sampled neurons whose nearest by output is their nearest by input, or a copy of it. The search
    /// by output is made only where that one's output beats a few rivals, which halves the cost.
    fn agreeing(&self, sampled: &Responses, nearest: &[Nearest]) -> Result<Vec<usize>> {
        let (layer, mut promising) = (self.responses, (0..nearest.len()).collect_vec());
        for rivals in self.rivals.iter().filter(|rivals| rivals.count() > 0) {
            let fewer = (promising.len() < sampled.count()).then(|| sampled.output.select(promising.iter().copied()));
            let best = Bank::on_host(rivals).nearest(fewer.as_ref().unwrap_or(&sampled.output))?;
            // The slack is for a rival that is a copy of the partner.
            let stands_out = |(row, (_, rival)): &(usize, Nearest)| {
                simd::dot(sampled.output.row(*row), layer.output.row(nearest[*row].0)).abs() >= 0.9 * rival
            };
            promising = promising.into_iter().zip(best).filter(stands_out).map(|(row, _)| row).collect();
        }
        let by_output = self.outputs.nearest(&sampled.output.select(promising.iter().copied()))?;
        let agrees = |(row, (other, _)): &(usize, Nearest)| {
            *other == nearest[*row].0 || layer.is_copy(nearest[*row].0, layer, *other)
        };
        Ok(promising.into_iter().zip(by_output).filter(agrees).map(|(row, _)| row).collect())
    }

    /// The rows of `sampled` whose layers are worth counting in full, in order.
    pub fn screen(&self, sampled: &Responses) -> Result<Vec<usize>> {
        let search = if sampled.count() > LARGE_SCREEN { Bank::likely_nearest } else { Bank::nearest };
        let nearest = search(&self.inputs, &sampled.input)?;
        Ok(nearest
            .iter()
            .positions(|(_, by_input)| *by_input >= WHOLE)
            .merge(self.agreeing(sampled, &nearest)?)
            .collect())
    }

    /// How well a sampled neuron's output is matched by the best sum of the neurons that share its
    /// input: the pieces of a split neuron, or the real one among decoys. The share of it that as
    /// many random directions would hold is taken off.
    fn rejoined(&self, sampled: &Responses, row: usize, nearest: f32) -> f32 {
        let (layer, output) = (self.responses, sampled.output.row(row));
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

    fn count_once(&self, sampled: &Responses, nearest: &[Nearest]) -> Result<PairCount> {
        let likeness = |row: usize| sampled.likeness(row, self.responses, nearest[row].0).min(1.0);
        let agreeing = self.agreeing(sampled, nearest)?;
        let close =
            nearest.iter().positions(|(_, by_input)| *by_input >= WHOLE).unique_by(|&row| nearest[row].0).collect_vec();
        let whole = close.iter().map(|&row| match likeness(row) {
            alone if alone >= WHOLE => (row, alone),
            _ => (row, self.rejoined(sampled, row, nearest[row].1).min(nearest[row].1).min(1.0)),
        });
        let whole = whole.filter(|(_, likeness)| *likeness >= WHOLE).collect_vec();
        Ok(PairCount {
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
        })
    }

    /// Where responses fill only a few dimensions, any neuron finds a partner. So a pair that shows anything
    /// is counted again with each sampled neuron given another's output, which no real partner has.
    pub fn count(&self, sampled: &Responses) -> Result<PairCount> {
        let nearest = self.inputs.nearest(&sampled.input)?;
        let mut pair = self.count_once(sampled, &nearest)?;
        if pair.agreeing.count >= CONTROL_NOISE || pair.by_input > 0 {
            let control = self.count_once(&sampled.with_outputs_passed_on(), &nearest)?;
            pair.agreeing.count = beyond_control(pair.agreeing.count, control.agreeing.count);
            pair.whole.count = beyond_control(pair.whole.count, control.whole.count);
            (pair.control, pair.control_neurons) =
                (control.agreeing.count.max(control.whole.count), control.whole_neurons);
        }
        Ok(pair)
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
