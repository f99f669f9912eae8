//! How MLP neurons respond to words, which no rotation, norm folding, shuffle or rescaling changes.
//!
//! With E the words' embedding rows and g the gain of the norm before the MLP, a neuron's input
//! response is `(E ⊙ g) w_gate` and its output response is `E w_down`.

use crate::{
    checkpoint::{Checkpoint, NormKind, Role, Weight},
    domain::{Result, Rows},
    engine::simd::{self, vectorized},
};

/// A response is flat if centring leaves less than this share of its length.
const FLAT: f64 = 1e-5;

/// The least that must be left of an output response once the input response is taken out of it.
const OWN_PART: f32 = 0.1;

/// Two neurons are copies if both their responses correlate this well.
const COPY: f32 = 0.9;

/// The embedding rows of some words, as an MLP would see them.
pub struct WordRows(Rows);

/// The two matrices of each of a layer's MLPs, with a row a neuron, and the rows that they meet.
/// Neurons are numbered through all of them.
pub struct Mlp<'a> {
    parts: Vec<(Weight, Weight)>,
    gained: Rows,
    words: &'a Rows,
}

impl WordRows {
    pub fn read(checkpoint: &Checkpoint, ids: &[usize]) -> Result<Self> {
        let mut rows = checkpoint.get(Role::Embedding, None)?.weight.select(ids)?;
        if checkpoint.spec.norm == NormKind::Layer {
            for row in rows.iter_mut() {
                let mean = (simd::sum(row, row, |x, _| x.into()) / row.len() as f64) as f32;
                row.iter_mut().for_each(|x| *x -= mean);
            }
        }
        Ok(Self(rows))
    }

    pub fn mlp(&self, checkpoint: &Checkpoint, layer: usize) -> Result<Mlp<'_>> {
        let mut gained = self.0.clone();
        if let Some(norm) = checkpoint.find(Role::MlpNorm, Some(layer)) {
            let gain = norm.weight.vector()?;
            gained.iter_mut().for_each(|row| row.iter_mut().zip(&gain).for_each(|(x, gain)| *x *= gain));
        }
        Ok(Mlp { parts: checkpoint.mlps(layer), gained, words: &self.0 })
    }
}

impl Mlp<'_> {
    pub fn neurons(&self) -> usize {
        self.parts.iter().map(|(reads, _)| reads.rows()).sum()
    }

    pub fn all(&self) -> Result<Responses> {
        let [mut input, mut output] = [(); 2].map(|()| Rows::zeros(0, self.words.count()));
        for (reads, writes) in &self.parts {
            input.append(reads.dots(&self.gained)?);
            output.append(writes.dots(self.words)?);
        }
        Ok(Responses::new(input, output))
    }

    pub fn some(&self, neurons: &[usize]) -> Result<Responses> {
        let ([mut input, mut output], mut first) =
            ([(); 2].map(|()| Rows::zeros(neurons.len(), self.words.width())), 0);
        for (reads, writes) in &self.parts {
            let own = neurons.iter().enumerate().filter(|(_, neuron)| (first..first + reads.rows()).contains(neuron));
            let (places, rows): (Vec<_>, Vec<_>) = own.map(|(place, neuron)| (place, neuron - first)).unzip();
            first += reads.rows();
            for (weight, all) in [(reads, &mut input), (writes, &mut output)].into_iter().filter(|_| !rows.is_empty()) {
                weight
                    .select(&rows)?
                    .iter()
                    .zip(&places)
                    .for_each(|(row, &place)| all.row_mut(place).copy_from_slice(row));
            }
        }
        let mut responses =
            Responses::new(Rows::dots(input.view(), self.gained.view()), Rows::dots(output.view(), self.words.view()));
        responses.neurons.iter_mut().for_each(|neuron| *neuron = neurons[*neuron]);
        Ok(responses)
    }
}

/// The usable neurons' responses: centred, of unit length, and with no input part in the output.
/// So a dot product of two is their correlation.
pub struct Responses {
    /// Which neuron each row is.
    pub neurons: Vec<usize>,
    pub input: Rows,
    pub output: Rows,
}

/// Centres and scales to unit length, unless the response is flat. In f64, because a forger may
/// scale a neuron to the edge of what f32 can square.
#[inline(always)]
fn standardise(response: &mut [f32]) -> bool {
    let mean = simd::sum(response, response, |x, _| x.into()) / response.len() as f64;
    let spread = simd::sum(response, response, |x, _| (f64::from(x) - mean) * (f64::from(x) - mean)).sqrt();
    let scale = spread.recip();
    for x in response.iter_mut() {
        *x = ((f64::from(*x) - mean) * scale) as f32;
    }
    spread.is_finite() && spread > FLAT * mean.abs() * (response.len() as f64).sqrt()
}

/// Without this step, tied matrices would make every neuron agree with its own partner.
#[inline(always)]
fn remove_input_part(output: &mut [f32], input: &[f32]) -> bool {
    simd::add_scaled(output, -simd::dot(output, input), input);
    let left = simd::dot(output, output).sqrt();
    let scale = left.recip();
    for x in output.iter_mut() {
        *x *= scale;
    }
    left >= OWN_PART
}

impl Responses {
    pub fn new(mut input: Rows, mut output: Rows) -> Self {
        let mut neurons = Vec::with_capacity(input.count());
        vectorized(
            #[inline(always)]
            || {
                for (neuron, (input, output)) in input.iter_mut().zip(output.iter_mut()).enumerate() {
                    if standardise(input) && standardise(output) && remove_input_part(output, input) {
                        neurons.push(neuron);
                    }
                }
            },
        );
        if neurons.len() < input.count() {
            (input, output) = (input.select(neurons.iter().copied()), output.select(neurons.iter().copied()));
        }
        Self { neurons, input, output }
    }

    pub fn empty(words: usize) -> Self {
        Self { neurons: Vec::new(), input: Rows::zeros(0, words), output: Rows::zeros(0, words) }
    }

    pub fn count(&self) -> usize {
        self.neurons.len()
    }

    pub fn push(&mut self, from: &Self, row: usize) {
        self.neurons.push(from.neurons[row]);
        self.input.push(from.input.row(row));
        self.output.push(from.output.row(row));
    }

    /// The weaker of the two correlations between one of these neurons and one of `other`.
    pub fn likeness(&self, row: usize, other: &Self, other_row: usize) -> f32 {
        let input = simd::dot(self.input.row(row), other.input.row(other_row));
        input.abs().min(simd::dot(self.output.row(row), other.output.row(other_row)).abs())
    }

    pub fn is_copy(&self, row: usize, other: &Self, other_row: usize) -> bool {
        self.likeness(row, other, other_row) >= COPY
    }

    /// Adds the neurons of `from` that copy none held so far, until `limit` are held.
    pub fn add_distinct(&mut self, from: &Self, limit: usize) {
        for row in 0..from.count() {
            if self.count() < limit && (0..self.count()).all(|held| !self.is_copy(held, from, row)) {
                self.push(from, row);
            }
        }
    }
}
