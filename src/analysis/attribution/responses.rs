//! How MLP neurons respond to words, which no rotation, norm folding, shuffle or rescaling changes.
//!
//! With E the words' embedding rows and g the gain of the norm before the MLP, a neuron's input
//! response is `(E ⊙ g) w_gate` and its output response is `E w_down`.

use crate::{
    checkpoint::{Affine, Checkpoint, NormKind, Role},
    domain::{
        Result, Rows,
        simd::{self, vectorized},
    },
    engine::Compute,
};

/// A response is flat if centring leaves less than this share of its length.
const FLAT: f64 = 1e-5;

/// The least that must be left of an output response once the input response is taken out of it.
const OWN_PART: f32 = 0.1;

/// Two neurons are copies if both their responses correlate this well.
const COPY: f32 = 0.9;

/// What stands for some words, a row each, as an MLP would see them.
#[derive(Clone)]
pub struct WordRows(Rows);

/// Some neurons' weights, a row a neuron, each scaled so that its largest value is 1. What it reads has the gain in it.
pub struct NeuronRows {
    pub reads: Rows,
    pub writes: Rows,
}

fn times_gain(rows: &mut Rows, norm: Option<&Affine>) -> Result<()> {
    let gain = norm.map_or(Ok(Vec::new()), |norm| norm.weight.vector())?;
    rows.iter_mut().for_each(|row| row.iter_mut().zip(&gain).for_each(|(x, gain)| *x *= gain));
    Ok(())
}

/// Divides each row by its size, unless it has none.
fn rescale(rows: &mut Rows, size: impl Fn(&[f32]) -> f64) {
    for row in rows.iter_mut() {
        let scale = Some(size(row).recip()).filter(|scale| scale.is_finite()).unwrap_or(0.0);
        row.iter_mut().for_each(|x| *x = (f64::from(*x) * scale) as f32);
    }
}

impl WordRows {
    pub fn new(mut rows: Rows, norm: NormKind) -> Self {
        for row in rows.iter_mut().filter(|_| norm == NormKind::Layer) {
            let mean = (simd::sum(row, row, |x, _| x.into()) / row.len() as f64) as f32;
            row.iter_mut().for_each(|x| *x -= mean);
        }
        Self(rows)
    }

    pub fn embedding(checkpoint: &Checkpoint, ids: &[usize]) -> Result<Self> {
        Ok(Self::new(checkpoint.get(Role::Embedding, None)?.weight.select(ids)?, checkpoint.spec.norm))
    }

    /// The output head's rows times the final norm's gain, if the head has a row for every word.
    pub fn head(checkpoint: &Checkpoint, ids: &[usize]) -> Result<Option<Self>> {
        let Some(head) = checkpoint.head().ok().filter(|head| ids.iter().all(|&id| id < head.weight.rows())) else {
            return Ok(None);
        };
        let mut rows = head.weight.select(ids)?;
        times_gain(&mut rows, checkpoint.find(Role::FinalNorm, None))?;
        Ok(Some(Self::new(rows, checkpoint.spec.norm)))
    }

    pub fn of_unit_length(mut self) -> Self {
        rescale(&mut self.0, |row| simd::sum(row, row, |x, _| f64::from(x) * f64::from(x)).sqrt());
        self
    }

    pub fn about_their_mean(mut self) -> Self {
        let (mut mean, share) = (vec![0.0; self.0.width()], (self.0.count() as f32).recip());
        self.0.iter().for_each(|row| simd::add_scaled(&mut mean, share, row));
        self.0.iter_mut().for_each(|row| simd::add_scaled(row, -1.0, &mean));
        self
    }

    pub fn rows(&self) -> &Rows {
        &self.0
    }

    pub fn gained(&self, norm: Option<&Affine>) -> Result<Rows> {
        let mut gained = self.0.clone();
        times_gain(&mut gained, norm).map(|()| gained)
    }

    /// Of all of a layer's neurons, numbered through its MLPs.
    pub fn responses(&self, checkpoint: &Checkpoint, layer: usize, compute: &Compute) -> Result<Responses> {
        let gained = self.gained(checkpoint.find(Role::MlpNorm, Some(layer)))?;
        let [mut input, mut output] = [(); 2].map(|()| Rows::zeros(0, self.0.count()));
        for (reads, writes) in checkpoint.mlps(layer) {
            input.append(compute.dots(&reads, &gained)?);
            output.append(compute.dots(&writes, &self.0)?);
        }
        Ok(Responses::new(input, output))
    }
}

impl NeuronRows {
    pub fn read(checkpoint: &Checkpoint, layer: usize, neurons: &[usize]) -> Result<Self> {
        let ([mut reads, mut writes], mut first) =
            ([(); 2].map(|()| Rows::zeros(neurons.len(), checkpoint.spec.width)), 0);
        for mlp in checkpoint.mlps(layer) {
            let own = neurons.iter().enumerate().filter(|(_, neuron)| (first..first + mlp.0.rows()).contains(neuron));
            let (places, rows): (Vec<_>, Vec<_>) = own.map(|(place, neuron)| (place, neuron - first)).unzip();
            first += mlp.0.rows();
            for (weight, all) in [(mlp.0, &mut reads), (mlp.1, &mut writes)].into_iter().filter(|_| !rows.is_empty()) {
                weight
                    .select(&rows)?
                    .iter()
                    .zip(&places)
                    .for_each(|(row, &place)| all.row_mut(place).copy_from_slice(row));
            }
        }
        times_gain(&mut reads, checkpoint.find(Role::MlpNorm, Some(layer)))?;
        [&mut reads, &mut writes]
            .into_iter()
            .for_each(|rows| rescale(rows, |row| simd::max(row, row, |x, _| x.abs()).into()));
        Ok(Self { reads, writes })
    }

    pub fn responses(&self, words: &WordRows) -> Responses {
        Responses::new(Rows::dots(self.reads.view(), words.0.view()), Rows::dots(self.writes.view(), words.0.view()))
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

    pub fn select(&self, rows: &[usize]) -> Self {
        let [input, output] = [&self.input, &self.output].map(|side| side.select(rows.iter().copied()));
        Self { neurons: rows.iter().map(|&row| self.neurons[row]).collect(), input, output }
    }

    /// The same inputs, each with the next neuron's output.
    pub fn with_outputs_passed_on(&self) -> Self {
        let mut output = self.output.select((0..self.count()).map(|row| (row + 1) % self.count()));
        for (output, input) in output.iter_mut().zip(self.input.iter()) {
            if !remove_input_part(output, input) {
                output.fill(0.0);
            }
        }
        Self { neurons: self.neurons.clone(), input: self.input.clone(), output }
    }

    /// The weaker of the two correlations between one of these neurons and one of `other`.
    pub fn likeness(&self, row: usize, other: &Self, other_row: usize) -> f32 {
        let input = simd::dot(self.input.row(row), other.input.row(other_row));
        input.abs().min(simd::dot(self.output.row(row), other.output.row(other_row)).abs())
    }

    #[inline(always)]
    pub fn is_copy(&self, row: usize, other: &Self, other_row: usize) -> bool {
        simd::dot(self.input.row(row), other.input.row(other_row)).abs() >= COPY
            && self.likeness(row, other, other_row) >= COPY
    }

    /// Adds the neurons of `from` that copy none held so far, until `limit` are held.
    pub fn add_distinct(&mut self, from: &Self, limit: usize) {
        vectorized(
            #[inline(always)]
            || {
                'next: for row in 0..from.count() {
                    if self.count() >= limit {
                        return;
                    }
                    for held in 0..self.count() {
                        if self.is_copy(held, from, row) {
                            continue 'next;
                        }
                    }
                    self.push(from, row);
                }
            },
        );
    }
}
