//! What is kept of a reference so that suspects can be matched without its weights.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{
    neuron_match::SAMPLED_NEURONS,
    responses::{Responses, WordRows},
};
use crate::{
    analysis::bundle::{Bundle, BundleWriter},
    checkpoint::{Checkpoint, Outline, Role},
    domain::{Digest, Progress, Result, Rows, Seed, ensure},
};

pub const FINGERPRINT_VERSION: u32 = 1;

/// Words are drawn from this many of the commonest.
const COMMON_WORDS: usize = 4096;

/// Four times what a match uses, so that enough are left in a suspect with another tokenizer.
const STORED_WORDS: usize = 1024;

/// Each section has tensors under its own name, so that more can be added.
#[derive(Serialize, Deserialize)]
struct Description {
    version: u32,
    model: Digest,
    seed: Digest,
    outline: Outline,
    neurons: NeuronSection,
    alignment: AlignmentSection,
    tensor_hashes: BTreeMap<String, Digest>,
}

/// `neurons.LAYER.index`, `.input` and `.output`, with a column a word.
#[derive(Serialize, Deserialize)]
struct NeuronSection {
    /// In the order drawn.
    words: Vec<String>,
}

/// `alignment.embeddings`, with a row a word, divided by `scale`.
#[derive(Serialize, Deserialize)]
struct AlignmentSection {
    words: Vec<String>,
    scale: f32,
}

pub struct Fingerprint {
    file: Bundle<Description>,
    columns: HashMap<String, usize>,
}

impl Fingerprint {
    pub fn compute(checkpoint: &Checkpoint, model: Digest, seed: &Seed, progress: &Progress) -> Result<Vec<u8>> {
        let (spec, mut file) = (&checkpoint.spec, BundleWriter::default());
        let common = checkpoint.vocabulary()?.commonest(COMMON_WORDS.max(2 * spec.width));
        ensure!(
            !common.is_empty(),
            BadCheckpoint,
            "its tokenizer holds no lower-case Latin words, which the neuron match needs"
        );
        let drawn =
            common.iter().take(COMMON_WORDS).sorted_by_cached_key(|(word, _)| seed.rank("word", word.as_bytes()));
        let (words, ids): (Vec<_>, Vec<_>) = drawn.take(STORED_WORDS).map(|&(word, id)| (word.to_owned(), id)).unzip();
        let rows = WordRows::read(checkpoint, &ids)?;

        let samples = (0..spec.layers)
            .into_par_iter()
            .map(|layer| progress.check().and_then(|()| sample(checkpoint, &rows, layer, words.len(), seed)));
        for (layer, sampled) in samples.collect::<Result<Vec<_>>>()?.iter().enumerate() {
            file.indices(
                format!("neurons.{layer}.index"),
                &sampled.neurons.iter().map(|&neuron| neuron as u32).collect_vec(),
            );
            file.half_matrix(format!("neurons.{layer}.input"), &sampled.input);
            file.half_matrix(format!("neurons.{layer}.output"), &sampled.output);
        }
        progress.at(0.5)?;

        let mut embeddings =
            checkpoint.get(Role::Embedding, None)?.weight.select(&common.iter().map(|&(_, id)| id).collect_vec())?;
        let scale = embeddings.values().iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
        embeddings.iter_mut().flatten().for_each(|x| *x /= scale);
        file.half_matrix("alignment.embeddings".into(), &embeddings);

        file.finish(&Description {
            version: FINGERPRINT_VERSION,
            model,
            seed: seed.hash(),
            outline: checkpoint.outline(),
            neurons: NeuronSection { words },
            alignment: AlignmentSection { words: common.iter().map(|&(word, _)| word.into()).collect(), scale },
            tensor_hashes: checkpoint.tensor_hashes(progress)?,
        })
    }

    pub fn read(bytes: Bytes) -> Result<Self> {
        let file = Bundle::<Description>::read(bytes)?;
        let version = file.description.version;
        ensure!(
            version == FINGERPRINT_VERSION,
            Internal,
            "a stored fingerprint has version {version}; upgrade Forebear to read it"
        );
        let columns = file.description.neurons.words.iter().cloned().zip(0..).collect();
        Ok(Self { file, columns })
    }

    pub fn bytes(&self) -> usize {
        self.file.bytes()
    }

    pub fn outline(&self) -> &Outline {
        &self.file.description.outline
    }

    pub(super) fn words(&self) -> &[String] {
        &self.file.description.neurons.words
    }

    pub(super) fn column(&self, word: &str) -> Option<usize> {
        self.columns.get(word).copied()
    }

    /// The indices of a layer's sampled neurons.
    pub(super) fn neurons(&self, layer: usize) -> Result<Vec<u32>> {
        self.file.indices(&format!("neurons.{layer}.index"))
    }

    /// The responses of a layer's first `count` sampled neurons to the words in `columns`.
    ///
    /// The stored output is already free of the input over all stored words. Freeing it again over
    /// these gives what the raw response would, since either way only multiples of the input go.
    pub(super) fn responses(&self, layer: usize, count: usize, columns: &[usize]) -> Result<Responses> {
        let side = |side: &str| -> Result<Rows> {
            let stored = self.file.first_rows(&format!("neurons.{layer}.{side}"), count)?;
            Ok(Rows::new(
                stored.iter().flat_map(|row| columns.iter().map(|&column| row[column])).collect(),
                columns.len(),
            ))
        };
        Ok(Responses::new(side("input")?, side("output")?))
    }

    /// Common words and their embedding rows, up to scale.
    pub(super) fn alignment(&self) -> Result<(&[String], Rows)> {
        Ok((&self.file.description.alignment.words, self.file.matrix("alignment.embeddings")?))
    }
}

/// The first usable neurons of a secret shuffle. Copies of one already taken are passed over, or a
/// layer full of repeats would leave too few distinct neurons to recognise its child by.
fn sample(checkpoint: &Checkpoint, rows: &WordRows, layer: usize, words: usize, seed: &Seed) -> Result<Responses> {
    let mlp = rows.mlp(checkpoint, layer)?;
    let order = (0..mlp.neurons())
        .sorted_by_cached_key(|neuron| seed.rank("neuron", format!("{layer} {neuron}").as_bytes()))
        .collect_vec();
    let (mut sampled, mut rest, mut step) = (Responses::empty(words), order.as_slice(), SAMPLED_NEURONS + 8);
    while sampled.count() < SAMPLED_NEURONS && !rest.is_empty() {
        let (tried, later) = rest.split_at(step.min(rest.len()));
        sampled.add_distinct(&mlp.some(tried)?, SAMPLED_NEURONS);
        (rest, step) = (later, 2 * step);
    }
    Ok(sampled)
}
